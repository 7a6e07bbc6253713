#pragma once

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Returns `x` times the transposed `weight`, which have one 16-bit dtype, as float32 that may be
/// `Partial`. If the caller rounds all that it makes of this to that dtype, it sets `is_rounded`,
/// and the gradients are 16-bit products too. It runs inside an `OperatorCall`.
ShardTensor unrounded_linear(const ShardTensor& x, const ShardTensor& weight, bool is_rounded);

}  // namespace shardtensor::internal
