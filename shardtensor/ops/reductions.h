#pragma once

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

// Each reduces all the elements to a replicated scalar, with the same bits on every rank; read it
// with `item<T>()`. Collective. Result dtypes are NumPy's, and sums run in 64 bits.

/// Booleans and integers give int64, or uint64 if unsigned.
ShardTensor sum(const ShardTensor& x);
/// Booleans and integers give float64. NaN if there are no elements.
ShardTensor mean(const ShardTensor& x);
/// NaN if any element is. Throws if there are no elements.
ShardTensor min(const ShardTensor& x);
ShardTensor max(const ShardTensor& x);

}  // namespace shardtensor
