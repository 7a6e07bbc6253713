#pragma once

// These reductions have results that are wider than their inputs, for callers that go on computing
// with them. They are collective and differentiable, and run inside an `OperatorCall`.

#include "shardtensor/ops/reductions.h"

namespace shardtensor::internal {

/// Returns `sum`, rounded to `dtype`, which is inexact, and complex if `x` is.
ShardTensor sum_as(const ShardTensor& x, DType dtype, const Dims& dims = {},
                   const SumOptions& options = {});

/// Returns `norm` of all the elements, as float64.
ShardTensor wide_norm(const ShardTensor& x, double ord);

/// Returns the sum of all of `terms * weights`, over `divisor`, with every step in float64. The
/// first two are floating-point and of one shape, and undefined `weights` are 1. `divisor` is a
/// number, or a replicated float64 scalar.
ShardTensor wide_weighted_sum(const ShardTensor& terms, const ShardTensor& weights,
                              const Operand& divisor);

}  // namespace shardtensor::internal
