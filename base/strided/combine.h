#pragma once

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// Sets each element of `to` to `op(to, from)`. The regions have one shape and dtype and do not
/// overlap. If `to` repeats an element through a zero stride, all the matching elements of `from`
/// are combined into it.
///
/// The reducers of Gloo and Open MPI drop NaN and saturate small integers, so all backends use this
/// function.
void combine(ReduceOp op, const Region& to, const Region& from);

/// Returns the value that leaves any other unchanged under `op`.
Scalar identity(ReduceOp op, DType dtype);

}  // namespace shardtensor::internal
