#pragma once

#include <optional>
#include <vector>

#include "shardtensor/nn/devices.h"
#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// `Devices` as meshes. Each *column* of a list is a mesh, with one rank of each replica.
struct ReplicaGrid {
  struct Source {
    friend bool operator==(const Source&, const Source&) = default;

    int column;
    int rank;
  };

  /// Collective over the world, for a list. Throws in the name of `name` if the devices are bad.
  ReplicaGrid(const char* name, const nn::Devices& devices, const nn::NamedTensors& tensors);

  int replicas() const { return static_cast<int>(meshes[0].shape()[axis]); }
  /// That of a rank, if it has one.
  std::optional<int> replica_of(int rank) const;
  /// The device of the first replica that has all of a tensor. There is none for one that is
  /// sharded over a column's mesh, and any other throws.
  std::optional<Source> source_of(const char* name, const nn::NamedTensor& named) const;

  std::vector<DeviceMesh> meshes;
  /// Along which the replicas lie.
  int axis = 0;
};

/// Parameters, then buffers.
nn::NamedTensors tensors_of(const nn::Module& module);

}  // namespace shardtensor::internal
