#pragma once

#include <vector>

#include "shardtensor/ops/random.h"

namespace shardtensor::internal {

/// A `ReplicaGroup` is the replicas that have a ready batch, each of which runs the module on
/// meshes of single ranks. Through the group, a layer treats their batches as one. All of them make
/// the same calls.
struct ReplicaGroup {
  /// Returns the current group if `x` is on a mesh of this rank's replica, and otherwise null.
  static const ReplicaGroup* around(const ShardTensor& x);

  /// Concatenates the replicas' tensors along dimension 0. Collective. Throws unless all give the
  /// same one of the module's tensors as `mark`, or none.
  ShardTensor joined(const char* name, const ShardTensor& x, const ShardTensor& mark = {}) const;
  /// Returns this replica's rows of a result that has the shape of a joined tensor under `spec`.
  ShardTensor own_rows(const ShardTensor& all, const ShardSpec& spec) const;
  /// Returns a tensor that is equal on all replicas as a replicated tensor in the same storage.
  ShardTensor shared(const ShardTensor& x) const;

  /// For each column of devices, these are the mesh of this replica's rank and the mesh of the
  /// whole group's ranks.
  std::vector<DeviceMesh> own;
  std::vector<DeviceMesh> together;
  int replica;
  /// Unlike the world's generator, this one has the same state on all replicas.
  Generator generator;
  /// These are the storages of the tensors that stand for the module's on this replica.
  std::vector<const Storage*> tensors = {};
};

[[noreturn]] void refuse_higher_derivatives_of_ready_batches();

}  // namespace shardtensor::internal
