#include "shardtensor/kernels/cpu/spatial_order.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace shardtensor::internal::cpu {

std::vector<int64_t> spatial_order(const double* rows, int64_t count, int64_t width, int64_t dims,
                                   bool joins_equals) {
  dims = std::min<int64_t>(dims, 3);
  const int64_t bits =
      std::min<int64_t>(std::bit_width(static_cast<uint64_t>(count / 8)), 21) / dims;
  std::vector<uint32_t> cells(count);
  for (int64_t dim = 0; dim < dims && bits > 0; ++dim) {
    double low = rows[dim];
    double high = low;
    for (int64_t row = 0; row < count; ++row) {
      low = std::min(low, rows[row * width + dim]);
      high = std::max(high, rows[row * width + dim]);
    }
    for (int64_t row = 0; row < count && low < high; ++row) {
      const auto place =
          static_cast<uint32_t>((rows[row * width + dim] - low) / (high - low) * ((1 << bits) - 1));
      for (int64_t bit = 0; bit < bits; ++bit)
        cells[row] |= (place >> bit & 1) << (bit * dims + dim);
    }
  }
  std::vector<int64_t> next((1 << (bits * dims)) + 1);
  for (const uint32_t cell : cells) ++next[cell + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<int64_t> order(count);
  for (int64_t row = 0; row < count; ++row) order[next[cells[row]]++] = row;
  const auto is_before = [&](int64_t a, int64_t b) {
    const auto [ours, theirs] =
        std::mismatch(rows + a * width, rows + (a + 1) * width, rows + b * width);
    return ours == rows + (a + 1) * width ? a < b : *ours < *theirs;
  };
  for (size_t cell = 0; joins_equals && cell + 1 < next.size(); ++cell)
    std::sort(order.begin() + (cell == 0 ? 0 : next[cell - 1]), order.begin() + next[cell],
              is_before);
  return order;
}

}  // namespace shardtensor::internal::cpu
