#pragma once

#include <shardtensor/shardtensor.h>

#include <array>

#include "examples/cavity/pressure.h"

namespace cavity {

/// The flow in a unit square whose top wall moves along x at speed 1. Dimension 0 is y, and
/// dimension 1 is x. The grid is staggered: the pressure lies in the cells, and each component of
/// the velocity lies on the faces that it crosses.
class Flow {
 public:
  /// The fluid starts at rest. The mesh has two axes.
  Flow(const st::DeviceMesh& mesh, int64_t side, double reynolds);

  struct StepReport {
    double acceleration;  ///< This is the largest on any face, which is 0 in a steady flow.
    int64_t pressure_iterations;
  };

  /// Takes one step of the projection method, with explicit advection and implicit viscosity.
  StepReport step();

  double time_step() const { return dt_; }
  /// Returns the x velocity, which has one more column than there are cells.
  const st::ShardTensor& u() const { return velocity_[1].value; }
  /// Returns the velocity at the cells' centres, with x and y along a third dimension.
  st::ShardTensor velocity() const;
  const st::ShardTensor& pressure() const { return pressure_; }

 private:
  struct Component {
    st::ShardTensor value;
    // These two have walls at rest, since a step does not change the speed of the lid.
    st::ShardTensor forcing;
    st::ShardTensor product;
  };

  template <int kDim>
  st::ShardTensor predict_change() const;
  template <int kDim>
  void subtract_gradient(const st::ShardTensor& potential) const;

  double h_;
  double viscosity_;
  double dt_;
  PressureSolver solver_;
  st::ShardTensor pressure_;
  st::ShardTensor inflow_;
  std::array<Component, 2> velocity_;
};

}  // namespace cavity
