#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/graph.h"

namespace shardtensor::internal {

/// Where `backward` starts.
struct Seed {
  GradEdge origin;
  ShardTensor gradient;
};

/// Goes back from the seeds, and adds to the gradient of each leaf.
void run_backward(const std::vector<Seed>& seeds, const BackwardOptions& options);

/// Runs a function of the program's on a member of `mesh`. If it throws, perhaps on this rank
/// alone, the others learn of that.
void run_programs_code(const DeviceMesh& mesh, absl::FunctionRef<void()> fn);

}  // namespace shardtensor::internal
