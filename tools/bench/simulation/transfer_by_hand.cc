#include "tools/bench/simulation/transfer_by_hand.h"

#include <vector>

namespace shardtensor::tools {

// Both functions first combine whole rows, and then work along the result.

void restrict_by_hand(const PaddedGrid& coarse, const PaddedGrid& fine) {
  fine.fill_ghosts();
  std::vector<double> buffer(fine.row_step);
  double* __restrict const sums = buffer.data() + 1;
  const int64_t y_step = fine.row_step;
  const int64_t z_step = fine.plane_step;
  const int64_t side = coarse.side;
  for (int64_t z = 0; z < coarse.planes; ++z) {
    for (int64_t y = 0; y < side; ++y) {
      const double* __restrict const in = fine.row(0, 2 * z, 2 * y);
      const auto across_rows = [&](int64_t at) {
        return in[at - y_step] + 2 * in[at] + in[at + y_step];
      };
#pragma omp simd
      for (int64_t x = -1; x < 2 * side; ++x)
        sums[x] = across_rows(x - z_step) + 2 * across_rows(x) + across_rows(x + z_step);
      double* __restrict const out = coarse.row(0, z, y);
#pragma omp simd
      for (int64_t x = 0; x < side; ++x)
        out[x] = (sums[2 * x - 1] + 2 * sums[2 * x] + sums[2 * x + 1]) / 64;
    }
  }
}

void prolong_by_hand(const PaddedGrid& fine, const PaddedGrid& coarse) {
  coarse.fill_ghosts();
  std::vector<double> buffer(coarse.row_step);
  double* __restrict const means = buffer.data();
  const int64_t side = coarse.side;
  for (int64_t z = 0; z < fine.planes; ++z) {
    for (int64_t y = 0; y < fine.side; ++y) {
      const double* __restrict const in = coarse.row(0, z / 2, y / 2);
      const int64_t y_step = y % 2 * coarse.row_step;
      const int64_t z_step = z % 2 * coarse.plane_step;
#pragma omp simd
      for (int64_t x = 0; x <= side; ++x)
        means[x] = (in[x] + in[x + y_step] + in[x + z_step] + in[x + y_step + z_step]) / 4;
      double* __restrict const out = fine.row(0, z, y);
#pragma omp simd
      for (int64_t x = 0; x < side; ++x) {
        out[2 * x] += means[x];
        out[2 * x + 1] += (means[x] + means[x + 1]) / 2;
      }
    }
  }
}

}  // namespace shardtensor::tools
