#pragma once

// All of these functions are collective over the world. For training, see `DataParallel`.

#include <vector>

#include "shardtensor/nn/devices.h"
#include "shardtensor/nn/module.h"

namespace shardtensor::nn {

struct ReplicateOptions {
  /// This says whether the copies need no gradients. Otherwise an original gets the sum of theirs.
  bool detach = false;
  /// This says whether to finish by calling `verify_replicas`.
  bool verify = false;
  /// Tensors of one source and dtype travel together, up to this size.
  int64_t bucket_bytes = 16 << 20;
};

/// Returns copies of tensors that are on the devices of the first replica, in their order. One on
/// `devices[0][j]` becomes a replicated tensor on the mesh of all the `devices[i][j]`.
std::vector<ShardTensor> broadcast_coalesced(const std::vector<ShardTensor>& tensors,
                                             const Devices& devices,
                                             const ReplicateOptions& options = {});

/// Throws `kMismatch` on every rank, with a name and two ranks, unless all that hold one part of a
/// tensor have the same bits. Only hashes travel.
void verify_replicas(const StateDict& state);

/// Holds copies of a module's parameters and buffers, which the module can compute with. The module
/// decides the mode, and a call throws once the module has been destroyed.
class Replicas {
 public:
  /// Returns one mesh for each column of the devices.
  const std::vector<DeviceMesh>& meshes() const { return meshes_; }
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& buffers() const { return buffers_; }

  /// Calls the module with the copies in place of its own tensors. Replica i works on piece i of
  /// an input that is sharded over one of the meshes.
  Value operator()(const Arguments& arguments) const;
  ShardTensor operator()(const ShardTensor& x) const {
    return (*this)({.positional = {x}}).tensor();
  }

 private:
  friend Replicas replicate(Module& module, const Devices& devices,
                            const ReplicateOptions& options);

  Replicas() = default;

  ModuleRef module_;
  std::vector<DeviceMesh> meshes_;
  NamedTensors originals_;
  NamedTensors parameters_;
  NamedTensors buffers_;
};

/// Broadcasts the parameters and buffers, as `broadcast_coalesced` does. The module stays as it is.
Replicas replicate(Module& module, const Devices& devices, const ReplicateOptions& options = {});

}  // namespace shardtensor::nn
