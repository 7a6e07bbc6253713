#pragma once

#include <cstdint>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

// A program may write through a pointer between a deferred operator and the time that this runs. So
// the evaluator copies small tensors that the program has pointers to, and hashes large ones.

/// Returns whether a shard is small enough to be copied or compared at every read.
inline bool is_cheap_to_copy(const Tensor& shard) {
  return shard.numel() * item_size(shard.dtype()) <= 256 << 10;
}

/// Returns a row-major copy of a tensor, to which nothing may write. It is the same as an earlier
/// one if that is still in use and the elements have not changed. Two calls with the same
/// `generation` take that for granted, unless it is 0.
Tensor snapshot_of(const Tensor& tensor, uint64_t generation = 0);

/// Hashes the elements of a tensor on the CPU, as fast as the rank can read them. The hash depends
/// on the strides, and serves only to compare one tensor at two times.
uint64_t quick_hash(const Tensor& tensor);

}  // namespace shardtensor::internal
