#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/base/setting.h"
#include "shardtensor/core/graph.h"

namespace shardtensor::internal {

/// Goes back from `origin`, whose gradient is given, and adds to that of each leaf.
void run_backward(const Origin& origin, const ShardTensor& gradient, bool retains_graph);

/// Runs a function of the program's on a member of `mesh`. If it throws, perhaps on this rank
/// alone, the others learn of that.
void run_programs_code(const DeviceMesh& mesh, absl::FunctionRef<void()> fn);

}  // namespace shardtensor::internal
