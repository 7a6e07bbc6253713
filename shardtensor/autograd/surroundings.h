#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <vector>

#include "shardtensor/base/setting.h"

namespace shardtensor::internal {

/// Runs a function with something in place that it depends on, such as a replica's parameters.
using Surrounding = std::function<void(absl::FunctionRef<void()>)>;

/// This thread's, outermost first. A checkpoint enters them again for its second run.
inline std::vector<Surrounding>& surroundings() {
  thread_local std::vector<Surrounding> entered;
  return entered;
}

inline void run_within(const std::vector<Surrounding>& more, absl::FunctionRef<void()> fn) {
  if (more.empty()) return fn();
  std::vector<Surrounding> all = surroundings();
  all.push_back(more[0]);
  const Setting entered(surroundings(), all);
  more[0]([&] { run_within({more.begin() + 1, more.end()}, fn); });
}

}  // namespace shardtensor::internal
