#pragma once

#include <functional>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/ops/creation/formula.h"

namespace shardtensor::internal {

/// Returns the tensor whose element at `index` is the formula of the position `dot(index, steps)`,
/// converted to `dtype`. By default that is its row-major position. `hash` stands for the formula.
/// It runs inside an `OperatorCall`.
ShardTensor generate(const ShardSpec& spec, DType dtype, uint64_t hash, const Formula& formula,
                     const Shape& steps = {});

/// This function sets `out` to the elements at some compact int64 positions, which have its shape.
using PositionKernel = std::function<void(const Tensor& out, const Tensor& positions)>;

/// Works as `generate` does on row-major positions, for a kernel that no fused group can hold.
ShardTensor generate_by_kernel(const ShardSpec& spec, DType dtype, uint64_t hash,
                               const PositionKernel& kernel);

}  // namespace shardtensor::internal
