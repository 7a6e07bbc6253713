#pragma once

#include <span>

#include "shardtensor/kernels/cpu/sweep.h"

namespace shardtensor::internal {

/// Whether the output of a sweep over `rows` is better written past the cache: it could not stay
/// there, and is not read anyway as an input.
bool is_worth_streaming(std::span<const Tensor* const> operands, const Rows& rows);

/// `kernel(rows)` for dense rows, through a small buffer, so that the output is never fetched.
void stream_rows_of(const Rows& rows, size_t operands, int64_t item_bytes, KernelRef<> kernel);

}  // namespace shardtensor::internal
