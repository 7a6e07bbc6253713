#pragma once

#include <cstdint>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

// A program may write through a pointer between a recorded operator and the time that this runs.
// A recorder copies small tensors that the program has pointers to. Copying or hashing a large one
// at every call would cost more than fusion gains, so it is mostly sampled.

/// A shard of at most this size is copied.
inline constexpr int64_t kMostCopiedBytes = 256 << 10;

/// Returns whether the elements of a tensor have the bits of its row-major `copy`.
bool has_same_bits(const Tensor& tensor, const Tensor& copy);

/// Hashes all the elements of a tensor on the CPU, or an even sample of them.
uint64_t hash_elements(const Tensor& tensor, bool takes_all);

}  // namespace shardtensor::internal
