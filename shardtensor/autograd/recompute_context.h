#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <vector>

#include "shardtensor/base/util/scoped_value.h"

namespace shardtensor::internal {

/// Runs a function with something in place that it depends on, such as a replica's parameters.
using RecomputeContext = std::function<void(absl::FunctionRef<void()>)>;

/// This thread's, outermost first. A checkpoint enters them again for its second run.
inline std::vector<RecomputeContext>& recompute_contexts() {
  thread_local std::vector<RecomputeContext> entered;
  return entered;
}

inline void run_within(const std::vector<RecomputeContext>& more, absl::FunctionRef<void()> fn) {
  if (more.empty()) return fn();
  std::vector<RecomputeContext> all = recompute_contexts();
  all.push_back(more[0]);
  const ScopedValue entered(recompute_contexts(), all);
  more[0]([&] { run_within({more.begin() + 1, more.end()}, fn); });
}

}  // namespace shardtensor::internal
