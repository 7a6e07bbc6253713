#pragma once

#include <span>

#include "shardtensor/kernels/cpu/sweep.h"

namespace shardtensor::internal {

/// Returns whether the output of a sweep over `rows` should bypass the cache. It should if it is
/// too large to stay there, and is not also read as an input.
bool is_worth_streaming(std::span<const Tensor* const> operands, const Rows& rows);

/// Runs `kernel` on dense rows through a small buffer, so that the output is never fetched.
void stream_rows_of(const Rows& rows, size_t operands, int64_t item_bytes, KernelRef<> kernel);

}  // namespace shardtensor::internal
