#pragma once

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// Sets each element of `to` to `op(to, from)`. The regions have one shape and dtype and do not
/// overlap. `to` may repeat an element through a zero stride, which then takes in all its partners.
///
/// The reducers of Gloo and Open MPI drop NaN and saturate small integers, so all backends use
/// this.
void combine(ReduceOp op, const Region& to, const Region& from);

/// The value that leaves any other unchanged under `op`.
Scalar identity(ReduceOp op, DType dtype);

}  // namespace shardtensor::internal
