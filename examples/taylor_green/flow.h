#pragma once

#include <shardtensor/shardtensor.h>

namespace taylor_green {

namespace st = shardtensor;

/// These are the components of a vector field, or their spectra.
struct Vector {
  st::ShardTensor x;
  st::ShardTensor y;
  st::ShardTensor z;
};

/// This is an incompressible flow in a periodic cube of side 2 pi, which starts as the Taylor-Green
/// vortex. It is advanced in Fourier space, with products taken on the grid.
class Flow {
 public:
  /// `grid` is a cube. It says how the fields are sharded in space.
  Flow(const st::ShardSpec& grid, double viscosity);

  /// Takes one step of the classical Runge-Kutta method.
  void advance(double dt);

  /// Returns the velocity on the grid, with its components along a fourth dimension.
  st::ShardTensor velocity() const;

  /// These are the means of half the squared velocity, and of half the squared vorticity.
  double energy() const;
  double enstrophy() const;

 private:
  Vector to_grid(const Vector& spectra) const;
  Vector curl(const Vector& spectra) const;
  Vector advection(const Vector& velocity) const;
  Vector acceleration(const Vector& velocity) const;

  st::Shape shape_;
  double viscosity_;
  Vector velocity_;
  Vector k_;
  /// This is 1 / k^2, but 0 for the mean flow.
  st::ShardTensor inverse_k2_;
  /// This is 1 for the modes that the two-thirds rule keeps, and 0 for the others.
  st::ShardTensor dealias_;
};

}  // namespace taylor_green
