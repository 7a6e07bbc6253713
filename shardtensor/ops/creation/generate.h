#pragma once

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/ops/creation/formula.h"

namespace shardtensor::internal {

/// Returns the tensor whose element at `index` is the formula of the position `dot(index, steps)`,
/// converted to `dtype`. By default that is its row-major position. `hash` stands for the formula.
/// It runs inside an `OperatorCall`.
ShardTensor generate(const ShardSpec& spec, DType dtype, uint64_t hash, const Formula& formula,
                     const Shape& steps = {});

}  // namespace shardtensor::internal
