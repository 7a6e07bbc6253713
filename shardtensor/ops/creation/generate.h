#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Returns the tensor whose element at `index` is `fn` of `dot(index, steps)`, converted to
/// `dtype`. By default that is its row-major position. `fn` gets a slab of positions at a time, as
/// int64, and `hash` stands for all else that it depends on. It runs inside an `OperatorCall`.
ShardTensor generate(const ShardSpec& spec, DType dtype, uint64_t hash,
                     absl::FunctionRef<Tensor(const Tensor&)> fn, const Shape& steps = {});

}  // namespace shardtensor::internal
