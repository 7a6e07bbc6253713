#pragma once

#include <optional>
#include <vector>

#include "shardtensor/nn/devices.h"
#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Represents `Devices` as meshes. Each *column* of a list is a mesh, with one rank of each
/// replica.
struct ReplicaGrid {
  struct Source {
    friend bool operator==(const Source&, const Source&) = default;

    int column;
    int rank;
  };

  /// Collective over the world if the devices are a list. Throws in the name of `name` if the
  /// devices are bad.
  ReplicaGrid(const char* name, const nn::Devices& devices, const nn::NamedTensors& tensors);

  int replicas() const { return static_cast<int>(meshes[0].shape()[axis]); }
  /// Returns the replica that `rank` belongs to, if any.
  std::optional<int> replica_of(int rank) const;
  /// Returns the device of the first replica that holds all of a tensor. Returns nothing for a
  /// tensor that is sharded over a column's mesh, and throws for any other.
  std::optional<Source> source_of(const char* name, const nn::NamedTensor& named) const;

  std::vector<DeviceMesh> meshes;
  /// The replicas lie along this axis of the meshes.
  int axis = 0;
};

/// Returns the module's parameters, followed by its buffers.
nn::NamedTensors tensors_of(const nn::Module& module);

}  // namespace shardtensor::internal
