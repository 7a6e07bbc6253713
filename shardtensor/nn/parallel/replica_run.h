#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardtensor/core/graph.h"
#include "shardtensor/nn/collate.h"
#include "shardtensor/nn/parallel/parameter_overrides.h"
#include "shardtensor/nn/parallel/replica_grid.h"

namespace shardtensor::internal {

/// What one replica makes of a ready batch, on meshes of single ranks. Its graph is its own.
struct ReplicaRun {
  /// What the other ranks have to know of it.
  struct Report {
    struct Output {
      int column;
      DType dtype;
      bool needs_gradient;
      Shape shape;
    };

    std::string encoded() const;
    static Report decoded(std::string_view bytes);

    /// The encoded list of the outputs and the targets, and the tensors in it.
    std::string structure;
    std::vector<Output> outputs;
    /// Among the module's tensors.
    std::vector<int64_t> written;
    /// From the generator that the replicas share, and from this one's own.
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
  /// By tensor of the module: what stood for it. Buffers are copies, so that a failure leaves no
  /// trace.
  std::vector<ShardTensor> own_tensors;
  /// By tensor of the module: what gets its gradient here, if it needs one.
  std::vector<GradEdge> leaves;
};

}  // namespace shardtensor::internal
