#pragma once

// Both sides of the fluid cases run the same arithmetic on a cell, so that only the loops, the
// memory and the messages differ.

#include <array>

#include "tools/bench/simulation/padded_grid_by_hand.h"

namespace shardtensor::tools {

inline constexpr int kLatticeSpeeds = 19;
inline constexpr std::array<std::array<int, 3>, kLatticeSpeeds> kLattice = {{
    {0, 0, 0},  {1, 0, 0},   {-1, 0, 0},  {0, 1, 0},  {0, -1, 0}, {0, 0, 1},   {0, 0, -1},
    {1, 1, 0},  {-1, -1, 0}, {1, -1, 0},  {-1, 1, 0}, {1, 0, 1},  {-1, 0, -1}, {1, 0, -1},
    {-1, 0, 1}, {0, 1, 1},   {0, -1, -1}, {0, 1, -1}, {0, -1, 1},
}};

/// Relaxes the populations of one cell of a D3Q19 lattice towards their equilibrium.
template <typename Populations>
SHARDTENSOR_INLINE void collide(Populations& f) {
  constexpr double kRate = 1.2;
  double density = -0.0;
  std::array<double, 3> u = {-0.0, -0.0, -0.0};
  SHARDTENSOR_UNROLL
  for (int q = 0; q < kLatticeSpeeds; ++q) {
    density += f[q];
    for (int dim = 0; dim < 3; ++dim) {
      if (kLattice[q][dim] != 0) u[dim] += kLattice[q][dim] * f[q];
    }
  }
  const double volume = 1 / density;
  for (double& part : u) part *= volume;
  const double base = 1 - 1.5 * (u[0] * u[0] + u[1] * u[1] + u[2] * u[2]);
  SHARDTENSOR_UNROLL
  for (int q = 0; q < kLatticeSpeeds; ++q) {
    double along = -0.0;
    for (int dim = 0; dim < 3; ++dim) {
      if (kLattice[q][dim] != 0) along += kLattice[q][dim] * u[dim];
    }
    const double weight = q == 0 ? 1.0 / 3 : q < 7 ? 1.0 / 18 : 1.0 / 36;
    f[q] = (1 - kRate) * f[q] + kRate * weight * density * (base + along * (3 + 4.5 * along));
  }
}

inline constexpr int kEulerVariables = 5;

/// Sets `next` to one cell's density, momenta and energy after a Lax-Friedrichs step of the Euler
/// equations. `read(c, z, y, x)` returns a variable at an offset.
template <typename State, typename Read>
SHARDTENSOR_INLINE void advance_gas(State& next, const Read& read) {
  constexpr double kCourant = 0.1;
  for (int c = 0; c < kEulerVariables; ++c) next[c] = -0.0;
  SHARDTENSOR_UNROLL
  for (int face = 0; face < 6; ++face) {
    const int dim = face / 2;
    const int side = face % 2 == 0 ? -1 : 1;
    std::array<double, kEulerVariables> q;
    for (int c = 0; c < kEulerVariables; ++c)
      q[c] = read(c, dim == 0 ? side : 0, dim == 1 ? side : 0, dim == 2 ? side : 0);
    const double volume = 1 / q[0];
    const double pressure = 0.4 * (q[4] - 0.5 * volume * (q[1] * q[1] + q[2] * q[2] + q[3] * q[3]));
    const double travel = -0.5 * kCourant * side * q[1 + dim] * volume;
    for (int c = 0; c < kEulerVariables; ++c) next[c] += q[c] * (1.0 / 6 + travel);
    next[1 + dim] -= 0.5 * kCourant * side * pressure;
    next[4] += travel * pressure;
  }
}

// These fill the ghost cells of their input, and take one step.
void lattice_step_by_hand(const PaddedGrid& next, const PaddedGrid& f);
void euler_step_by_hand(const PaddedGrid& next, const PaddedGrid& gas);

}  // namespace shardtensor::tools
