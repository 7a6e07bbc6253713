#pragma once

#include <absl/container/inlined_vector.h>

#include <span>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/cells.h"

namespace shardtensor::internal {

using Inputs = absl::InlinedVector<ShardTensor, 8>;
using Locals = absl::InlinedVector<const Tensor*, 9>;

/// Throws unless `out` and `inputs` suit a `map` or `stencil` over `dtype`.
void check_operands(const char* operation, DType dtype, const ShardTensor& out,
                    std::span<const ShardTensor* const> inputs);

/// The one for the device of `out`. Throws if there is none.
RowKernel kernel_for(const char* operation, const Kernels& kernels, const ShardTensor& out);

/// The local parts, that of `out` first.
Locals locals_of(const ShardTensor& out, const Inputs& inputs);

}  // namespace shardtensor::internal
