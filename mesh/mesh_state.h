#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/collectives/p2p/host_group.h"
#include "shardtensor/mesh/device_mesh.h"
#include "shardtensor/mesh/topology.h"

namespace shardtensor::internal {

class NcclContext;
class RedistributionCache;

/// What stands behind a `DeviceMesh`.
struct MeshState {
  World world;
  Backend backend;
  Device device;
  MeshTopology topology;
  /// This mesh and those parallel to it: its axes, then the ones that a sub-mesh leaves out. Unlike
  /// `topology`, it is the same on every rank.
  MeshTopology parent_topology;
  std::vector<std::string> names;
  /// This rank's, if it is a member.
  std::optional<Coordinate> coordinate;

  /// Null but on NCCL.
  std::shared_ptr<NcclContext> nccl_context;
  /// All ranks of the world, on the CPU. Moves to and from other meshes go through it, unless both
  /// are on one fabric.
  std::shared_ptr<HostGroup> world_group;
  /// On the device. Null outside the mesh.
  std::shared_ptr<ProcessGroup> members;
  /// The ranks that hold this mesh, and so learn its tensors' shapes: the world, or for a sub-mesh
  /// its members. On the CPU, and null outside a sub-mesh.
  std::shared_ptr<ProcessGroup> metadata_group;
  /// What it was made with, for making others like it.
  MeshOptions options;

  /// By axes, and by ranks. A group has a history, so each is made once.
  std::map<std::vector<int>, std::shared_ptr<MeshState>> sub_meshes = {};
  std::map<std::vector<int>, std::shared_ptr<MeshState>> selections = {};

  /// Reused by each operation in turn, so that a steady state allocates nothing.
  mutable P2POps scratch = {};
  /// Null until the first move.
  mutable std::shared_ptr<RedistributionCache> redistribution_cache = {};

  /// Has the same answer on every rank.
  bool has_same_ranks(const MeshState& other) const {
    return topology.axes() == other.topology.axes() && parent_topology == other.parent_topology;
  }

  P2POps& empty_p2p_ops() const {
    scratch.sends.clear();
    scratch.receives.clear();
    return scratch;
  }

  /// Throws an error that perhaps only this rank has met. Unless every member meets it here, the
  /// others throw when they next deal with this rank.
  [[noreturn]] void reject(const Error& error) const;

  ProcessGroup* host_members() const { return members != nullptr ? &members->on_host() : nullptr; }

  /// This rank's coordinate. Throws in the name of `operation` if it has none.
  const Coordinate& require_member(const char* operation) const;
  /// Throws in the name of `operation` if there is none.
  ProcessGroup& require_metadata_group(const char* operation) const;
  /// Throws in the name of `operation` unless `rank`, passed as `argument`, is in the audience.
  void check_root(const char* operation, const char* argument, int rank) const;
};

/// A mesh of some members of `parent` along one axis, on the same devices. Does not communicate.
DeviceMesh mesh_of_some(const DeviceMesh& parent, const std::vector<int>& ranks);

/// That of just this rank.
inline DeviceMesh own_mesh(const DeviceMesh& parent) {
  return mesh_of_some(parent, {parent.world().rank()});
}

}  // namespace shardtensor::internal
