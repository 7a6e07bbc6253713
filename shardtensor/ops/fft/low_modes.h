#pragma once

// These functions run the plans that keep only the low modes. They are for `Primitive::evaluate`.

#include "shardtensor/ops/fft/spectral.h"

namespace shardtensor::internal {

/// Transforms `x` by a plan that `keeps_low_modes`, into a new tensor.
///
/// If the modes are few, the field stays where it is. Each rank transforms its own parts of the
/// lines, and the ranks add up their terms of the modes, or all read the modes on the way back.
/// Otherwise it is transposed as usual, while it has as few elements as it can.
ShardTensor transformed_with_low_modes(const ShardTensor& x, const TransformPlan& plan);

/// Does one step of such a plan, along a dimension that is whole.
ShardTensor low_mode_step(const ShardTensor& x, const TransformStep& step,
                          const TransformPlan& plan, double scale);

/// Does one step of such a plan as `composed_step` does, along a dimension that stays sharded.
ShardTensor composed_low_mode_step(const ShardTensor& x, const TransformStep& step,
                                   const TransformPlan& plan);

}  // namespace shardtensor::internal
