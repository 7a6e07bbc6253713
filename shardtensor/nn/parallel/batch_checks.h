#pragma once

// `DataParallel` takes only a part of what each rank passes. These checks make sure that the rest
// is no data of that rank's own, which would be lost. Only checksums travel. They are collective
// over the ranks that hold the grid's meshes, and throw on all of them.

#include <vector>

#include "shardtensor/nn/collate.h"
#include "shardtensor/nn/parallel/replica_grid.h"

namespace shardtensor::internal {

/// Throws unless the ranks of all replicas have the same `wholes`. With none, it sends nothing.
void require_same_batch(const ReplicaGrid& grid, const std::vector<Tensor>& wholes);

/// Throws unless the ranks of each replica have the same `parts`, and other ranks have no data. A
/// rank outside the first mesh may pass empty or undefined tensors.
void require_batch_per_replica(const ReplicaGrid& grid, const std::vector<Tensor>& parts);

/// Throws unless each of the `batches` that a replica holds is empty, or is one that some replica
/// runs.
void require_all_batches_run(const ReplicaGrid& grid, const std::vector<nn::Batch>& batches);

}  // namespace shardtensor::internal
