#pragma once

#include <memory>

#include "shardtensor/solvers/linear_system.h"

namespace shardtensor::internal {

/// Returns `x` with the derivatives of the solution of a system, or of its adjoint. `x` is that
/// solution as a constant, and `residual` has the derivatives of `b - A x`. Its value is not read.
ShardTensor with_implicit_derivatives(const std::shared_ptr<LinearSystem>& system, bool is_adjoint,
                                      const ShardTensor& x, const ShardTensor& residual);

}  // namespace shardtensor::internal
