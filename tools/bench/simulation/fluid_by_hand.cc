#include "tools/bench/simulation/fluid_by_hand.h"

namespace shardtensor::tools {
namespace {

// Calls `compute(cell, read)` for each cell, and stores that cell's components.
template <int kComponents, typename Compute>
__attribute__((flatten)) void sweep_grid(const PaddedGrid& next, const PaddedGrid& grid,
                                         Compute compute) {
  const int64_t side = grid.side;
  const int64_t row_step = grid.row_step;
  const int64_t plane_step = grid.plane_step;
  const int64_t component_step = grid.component_step;
  for (int64_t z = 0; z < grid.planes; ++z) {
    for (int64_t y = 0; y < side; ++y) {
      const double* __restrict const in = grid.row(0, z, y);
      double* __restrict const out = next.row(0, z, y);
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int64_t x = 0; x < side; ++x) {
        std::array<double, kComponents> cell;
        compute(cell, [&](int c, int dz, int dy, int dx) {
          return in[c * component_step + dz * plane_step + dy * row_step + x + dx];
        });
        SHARDTENSOR_UNROLL
        for (int c = 0; c < kComponents; ++c) out[c * component_step + x] = cell[c];
      }
    }
  }
}

}  // namespace

void lattice_step_by_hand(const PaddedGrid& next, const PaddedGrid& f) {
  f.fill_ghosts(kLattice);
  sweep_grid<kLatticeSpeeds>(next, f, [](auto& cell, const auto& read) {
    SHARDTENSOR_UNROLL
    for (int q = 0; q < kLatticeSpeeds; ++q)
      cell[q] = read(q, -kLattice[q][0], -kLattice[q][1], -kLattice[q][2]);
    collide(cell);
  });
}

void euler_step_by_hand(const PaddedGrid& next, const PaddedGrid& gas) {
  gas.fill_ghosts();
  sweep_grid<kEulerVariables>(next, gas,
                              [](auto& cell, const auto& read) { advance_gas(cell, read); });
}

}  // namespace shardtensor::tools
