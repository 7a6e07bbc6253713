#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardtensor/core/graph.h"
#include "shardtensor/nn/collate.h"
#include "shardtensor/nn/parallel/parameter_overrides.h"
#include "shardtensor/nn/parallel/replica_grid.h"

namespace shardtensor::internal {

/// Runs the module on one replica's ready batch, on meshes of single ranks. The replica records a
/// graph of its own.
struct ReplicaRun {
  /// Holds what the other ranks have to know of the run.
  struct Report {
    struct Output {
      int column;
      DType dtype;
      bool needs_gradient;
      Shape shape;
    };

    std::string encoded() const;
    static Report decoded(std::string_view bytes);

    /// These are the encoded list of the outputs and the targets, and the tensors in it.
    std::string structure;
    std::vector<Output> outputs;
    /// These are the indices, among the module's tensors, of those that were written.
    std::vector<int64_t> written;
    /// These count the draws from the generator that the replicas share, and from this replica's
    /// own.
    uint64_t shared_draws = 0;
    uint64_t own_draws = 0;
  };

  ReplicaRun() = default;
  /// `whole` has each of the module's tensors, and a replicated form of it. The first
  /// `replica_group_size` replicas have batches.
  ReplicaRun(nn::Module& module, const ReplicaGrid& grid,
             const std::vector<ParameterOverride>& whole, const nn::Batch& batch, int replica,
             int replica_group_size);

  Report report;
  std::vector<ShardTensor> outputs;
  /// For each tensor of the module, this is the one that stood for it. Buffers are copies, so that
  /// a failure leaves no trace.
  std::vector<ShardTensor> own_tensors;
  /// For each tensor of the module, this edge gets its gradient on this replica, if it needs one.
  std::vector<GradEdge> leaves;
};

}  // namespace shardtensor::internal
