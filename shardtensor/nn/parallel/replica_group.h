#pragma once

#include <vector>

#include "shardtensor/ops/random.h"

namespace shardtensor::internal {

/// The replicas that have a ready batch, each of which runs the module on meshes of single ranks.
/// Through this, a layer treats their batches as one. All of them make the same calls.
struct ReplicaGroup {
  /// The current one, if `x` is on a mesh of this rank's replica.
  static const ReplicaGroup* around(const ShardTensor& x);

  /// The replicas' tensors, one after another along dimension 0. Collective. Throws unless all give
  /// the same one of the module's tensors as `mark`, or none.
  ShardTensor joined(const char* name, const ShardTensor& x, const ShardTensor& mark = {}) const;
  /// This replica's rows of a result that has the shape of a joined tensor under `spec`.
  ShardTensor own_rows(const ShardTensor& all, const ShardSpec& spec) const;
  /// A tensor that the replicas have alike, as a replicated one in the same storage.
  ShardTensor shared(const ShardTensor& x) const;

  /// By column of devices: the mesh of this replica's rank, and that of the crew's.
  std::vector<DeviceMesh> own;
  std::vector<DeviceMesh> together;
  int replica;
  /// In one state on all of them, unlike the world's.
  Generator generator;
  /// Of what stands for the module's tensors here.
  std::vector<const Storage*> tensors = {};
};

[[noreturn]] void refuse_higher_derivatives_of_ready_batches();

}  // namespace shardtensor::internal
