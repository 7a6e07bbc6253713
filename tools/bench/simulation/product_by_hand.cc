#include "tools/bench/simulation/product_by_hand.h"

namespace shardtensor::tools {

void multiply_by_hand(const ProductRows& rows, const double* __restrict x, double* __restrict y) {
  const int* starts = rows.starts.data();
  const int* columns = rows.columns.data();
  const double* values = rows.values.data();
  for (int64_t row = 0, count = std::ssize(rows.starts) - 1; row < count; ++row) {
    double sum = 0;
    for (int entry = starts[row]; entry < starts[row + 1]; ++entry)
      sum += values[entry] * x[columns[entry]];
    y[row] = sum;
  }
}

}  // namespace shardtensor::tools
