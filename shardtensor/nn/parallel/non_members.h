#pragma once

#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Gives the ranks outside a mesh the host `values` that its members have. Collective over both.
inline void broadcast_to_non_members(const char* operation, const MeshState& mesh,
                                     const Tensor& values) {
  if (mesh.metadata_group == nullptr || mesh.metadata_group->size() <= mesh.topology.size()) return;
  broadcast(*mesh.metadata_group, {.operation = operation, .is_metadata = true},
            mesh.topology.rank_at(0), values.region());
}

}  // namespace shardtensor::internal
