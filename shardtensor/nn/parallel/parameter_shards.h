#pragma once

// This file gathers parameters that are sharded along the data axis.

#include <list>
#include <vector>

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/nn/parallel/parameter_overrides.h"

namespace shardtensor::internal {

/// Returns whether a module is to use a copy of `parameter` that is gathered along `axis`.
bool is_gathered_along(const ShardTensor& parameter, int axis);

/// Returns a new leaf for the gathered copies of `parameter`, whose gradient goes straight to the
/// parameter's own. The edge is empty if that needs no gradient.
GradEdge leaf_of_gathered(const ShardTensor& parameter, int axis);

/// Gathers tensors along one axis, in one collective for each mesh. All ranks make the same calls.
class ParameterGather {
 public:
  /// Starts gathering the `shards`, each of which `is_gathered_along` the axis.
  ParameterGather(const char* name, std::vector<ShardTensor> shards, int axis);
  ParameterGather(const ParameterGather&) = delete;
  ParameterGather& operator=(const ParameterGather&) = delete;
  /// Completes the collectives. A failure is left for the mesh's next call to report.
  ~ParameterGather();

  /// Returns whether no shard has been overwritten since the start.
  bool is_current() const;
  /// Returns the gathered copies, which are constants.
  const std::vector<ShardTensor>& wait();

 private:
  void start_on(const DeviceMesh& mesh, int axis);

  const char* name_;
  std::vector<ShardTensor> shards_;
  std::vector<uint64_t> versions_;
  std::vector<ShardTensor> copies_;
  std::vector<DeviceMesh> meshes_;
  std::list<PendingPlan> pending_;
};

/// Returns a copy of each parameter that `is_gathered_along` the axis. The copies pass their
/// gradients on to the originals. Collective.
std::vector<ParameterOverride> gathered_along(const char* name, const nn::NamedTensors& parameters,
                                              int axis);

}  // namespace shardtensor::internal
