#pragma once

#include "shardtensor/nn/parallel/replica_grid.h"

namespace shardtensor::internal {

/// Returns copies of the tensors, in their order, each replicated on the column of its source. They
/// travel in buckets of one source and dtype, and so do the sums of their gradients.
std::vector<ShardTensor> broadcast(const char* name, const ReplicaGrid& grid,
                                   const nn::NamedTensors& tensors, int64_t bucket_bytes);

/// Gives every member of the mesh of some replicated tensors, of one dtype, the values that
/// `root` has in `sources`.
void broadcast_into(const char* name, std::span<const ShardTensor> targets, int root,
                    std::span<const ShardTensor> sources);

}  // namespace shardtensor::internal
