#pragma once

#include <absl/container/inlined_vector.h>

#include <span>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/cells.h"

namespace shardtensor::internal {

using KernelInputs = absl::InlinedVector<ShardTensor, 8>;
using Locals = absl::InlinedVector<const Tensor*, 9>;

/// Throws unless `out` and `inputs` suit a `map` or `stencil` over `dtype`.
void check_operands(const char* operation, DType dtype, const ShardTensor& out,
                    std::span<const ShardTensor* const> inputs);

/// Returns the kernel for the device of `out`. Throws if there is none.
RowKernel kernel_for(const char* operation, const Kernels& kernels, const ShardTensor& out);

/// Records that `out` is about to be overwritten with a function of the `inputs`.
void note_lineage_of_write(const ShardTensor& out, std::span<const ShardTensor* const> inputs,
                           uint64_t function_hash);

/// Returns the local parts, that of `out` first.
Locals locals_of(const ShardTensor& out, const KernelInputs& inputs);

}  // namespace shardtensor::internal
