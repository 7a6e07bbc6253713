#include "shardtensor/nn/parallel/replica_grid.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {
namespace {

using Rows = std::vector<std::vector<int>>;

std::string list_text(const std::vector<int>& ranks) {
  return "[" + absl::StrJoin(ranks, ", ") + "]";
}

std::string rows_text(const Rows& rows, bool is_flat) {
  const auto format = [&](std::string* out, const std::vector<int>& row) {
    *out += is_flat ? std::to_string(row[0]) : list_text(row);
  };
  return "[" + absl::StrJoin(rows, ", ", format) + "]";
}

void check_rows(const char* name, const Rows& rows, bool is_flat) {
  const std::string listed = rows_text(rows, is_flat);
  if (std::ranges::all_of(rows, &std::vector<int>::empty))
    fail_argument("%s: the list of devices %s is empty; name at least one", name, listed);
  std::map<int, size_t> replica_of;
  for (size_t replica = 0; replica < rows.size(); ++replica) {
    if (rows[replica].size() == rows[0].size()) continue;
    fail_argument(
        "%s: the replicas in %s are of unequal length, %d and %d; give each as many devices", name,
        listed, rows[0].size(), rows[replica].size());
  }
  for (size_t replica = 0; replica < rows.size(); ++replica) {
    for (const int device : rows[replica]) {
      const auto [entry, is_new] = replica_of.emplace(device, replica);
      if (is_new) continue;
      if (is_flat || entry->second == replica)
        fail_argument("%s: device %d is a duplicate in %s; list it once", name, device, listed);
      fail_argument("%s: device %d is shared by replicas %d and %d in %s; give each its own", name,
                    device, entry->second, replica, listed);
    }
  }
}

void check_existence(const char* name, const Rows& rows, bool is_flat, int ranks) {
  const auto count = static_cast<int64_t>(rows.size() * rows[0].size());
  if (count > ranks) {
    fail_argument(
        "%s: %s has more devices than exist, %d against the job's %d ranks; list fewer, or start "
        "more",
        name, rows_text(rows, is_flat), count, ranks);
  }
  for (const std::vector<int>& row : rows) {
    for (const int device : row) {
      if (device >= 0 && device < ranks) continue;
      fail_argument("%s: device %d in %s does not exist; use ranks from 0 to %d", name, device,
                    rows_text(rows, is_flat), ranks - 1);
    }
  }
}

}  // namespace

ReplicaGrid::ReplicaGrid(const char* name, const nn::Devices& devices,
                         const nn::NamedTensors& tensors) {
  if (devices.mesh_) {
    meshes = {*devices.mesh_};
    if (devices.data_axis_.empty()) return;
    const std::vector<std::string>& names = meshes[0].names();
    axis = static_cast<int>(std::ranges::find(names, devices.data_axis_) - names.begin());
    if (axis < std::ssize(names)) return;
    fail_argument("%s: %s has no axis \"%s\"; name one that it has", name, to_string(meshes[0]),
                  devices.data_axis_);
  }
  const Rows& rows = devices.replicas_;
  check_rows(name, rows, devices.is_flat_);
  if (tensors.empty())
    fail_argument(
        "%s: there is no tensor to take a world and a backend from; pass a DeviceMesh as the "
        "devices",
        name);
  const MeshState& model = tensors[0].tensor.mesh().state();
  check_existence(name, rows, devices.is_flat_, model.world.size());
  MeshOptions options = model.options;
  options.names = {"data"};
  for (size_t column = 0; column < rows[0].size(); ++column) {
    std::vector<int> ranks;
    ranks.reserve(rows.size());
    for (const std::vector<int>& row : rows) ranks.push_back(row[column]);
    meshes.push_back(DeviceMesh::from_ranks(model.world, {-1}, ranks, options));
  }
}

std::optional<int> ReplicaGrid::replica_of(int rank) const {
  for (const DeviceMesh& mesh : meshes) {
    if (const auto place = mesh.state().topology.coordinate_of(rank))
      return static_cast<int>((*place)[axis]);
  }
  return std::nullopt;
}

std::optional<ReplicaGrid::Source> ReplicaGrid::source_of(const char* name,
                                                          const nn::NamedTensor& named) const {
  const ShardTensor& tensor = named.tensor;
  const bool is_whole = tensor.mesh().size() == 1 ||
                        std::ranges::all_of(tensor.placements(), &Placement::is_replicate);
  if (!is_whole && std::ranges::count(meshes, tensor.mesh()) != 0) return std::nullopt;
  std::vector<int> first_replica;
  for (int column = 0; column < std::ssize(meshes); ++column) {
    for (const int rank : meshes[column].ranks()) {
      if (replica_of(rank) != 0) continue;
      if (is_whole && tensor.mesh().state().parent_topology.coordinate_of(rank))
        return Source{column, rank};
      first_replica.push_back(rank);
    }
  }
  if (!is_whole) {
    fail_argument(
        "%s: %s is %s, which no one device holds; replicate it, pass its mesh as the devices, or "
        "build the module on the mesh that has the data axis too",
        name, named.name, to_string(tensor));
  }
  fail_argument(
      "%s: %s is on %s, which is missing from the first replica, %s; build the module on that "
      "one's devices",
      name, named.name,
      tensor.mesh().size() == 1 ? "device " + std::to_string(tensor.mesh().ranks()[0])
                                : to_string(tensor.mesh()),
      list_text(first_replica));
}

nn::NamedTensors tensors_of(const nn::Module& module) {
  nn::NamedTensors tensors = module.parameters();
  std::ranges::copy(module.buffers(), std::back_inserter(tensors));
  return tensors;
}

}  // namespace shardtensor::internal
