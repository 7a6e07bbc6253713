#include "shardtensor/mesh/mesh_state.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

void MeshState::reject(const Error& error) const {
  if (members != nullptr) members->reject(error);
  throw Error(error);
}

void MeshState::align_with_parallel_meshes(Participants& participants) const {
  if (participants.ranks == nullptr || parent_topology.axes() == topology.axes()) return;
  std::vector<int> ranks =
      *(participants.first_replicas != nullptr ? participants.first_replicas : participants.ranks);
  for (int& rank : ranks) {
    Coordinate place = *parent_topology.coordinate_of(rank);
    std::fill(place.begin() + topology.axes(), place.end(), 0);
    rank = parent_topology.rank_at(place);
  }
  participants.first_replicas = std::make_shared<const std::vector<int>>(std::move(ranks));
}

const Coordinate& MeshState::require_member(const char* operation) const {
  if (!coordinate) {
    fail_argument(
        "%s: rank %d is outside the mesh of shape %s and holds none of its values; test "
        "is_member() first",
        operation, world.rank(), grid_text(topology.shape()));
  }
  return *coordinate;
}

ProcessGroup& MeshState::require_metadata_group(const char* operation) const {
  if (metadata_group == nullptr) require_member(operation);
  return *metadata_group;
}

void MeshState::check_root(const char* operation, const char* argument, int rank) const {
  if (rank < 0 || rank >= world.size()) {
    fail_argument("%s: %s is %d, but the job has %d ranks; pass a world rank from 0 to %d",
                  operation, argument, rank, world.size(), world.size() - 1);
  }
  if (metadata_group != world_group && !topology.coordinate_of(rank)) {
    fail_argument(
        "%s: %s is world rank %d, which is outside this sub-mesh; pass one of its "
        "ranks(), such as %d",
        operation, argument, rank, topology.rank_at(0));
  }
}

DeviceMesh mesh_of_ranks(const DeviceMesh& parent, const std::vector<int>& ranks) {
  MeshState& all = parent.state();
  std::shared_ptr<MeshState>& some = all.selections[ranks];
  if (some != nullptr) return DeviceMesh(some);
  const MeshTopology topology({ranks.size()}, ranks);
  const std::optional<Coordinate> place = topology.coordinate_of(all.world.rank());
  std::shared_ptr<ProcessGroup> members;
  std::shared_ptr<ProcessGroup> metadata_group;
  if (place) {
    members = all.members->subgroup(ranks, topology.hash());
    metadata_group = {members, &members->on_cpu()};
  }
  some = std::make_shared<MeshState>(MeshState{all.world,
                                               all.backend,
                                               all.device,
                                               topology,
                                               topology,
                                               {},
                                               place,
                                               all.nccl_context,
                                               all.world_group,
                                               members,
                                               metadata_group,
                                               all.options});
  return DeviceMesh(some);
}

}  // namespace shardtensor::internal
