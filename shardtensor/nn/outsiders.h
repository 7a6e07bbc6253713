#pragma once

#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Gives the ranks outside a mesh the host `values` that its members have. Collective over both.
inline void tell_outsiders(const char* operation, const MeshState& mesh, const Tensor& values) {
  if (mesh.audience == nullptr || mesh.audience->size() <= mesh.topology.size()) return;
  mesh.audience->broadcast({.operation = operation, .is_metadata = true}, mesh.topology.rank_at(0),
                           values.region());
}

}  // namespace shardtensor::internal
