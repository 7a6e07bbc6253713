#pragma once

#include "shardtensor/nn/collate.h"
#include "shardtensor/nn/parallel/replica_grid.h"

namespace shardtensor::internal {

/// Runs a module, whose tensors are on the grid's meshes, on each replica's own batch. Returns a
/// list of the joined outputs and the joined targets. Collective over the metadata group of the
/// grid's meshes.
nn::Value run_ready_batches(nn::Module& module, const ReplicaGrid& grid,
                            const std::vector<nn::Batch>& batches);

}  // namespace shardtensor::internal
