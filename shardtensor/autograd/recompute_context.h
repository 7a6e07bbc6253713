#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {

/// Runs a function with something in place that it depends on, such as a replica's parameters.
using RecomputeContext = std::function<void(absl::FunctionRef<void()>)>;

/// Records one `RecomputeContext` that this thread is inside.
struct RecomputeScope {
  const RecomputeContext& context;
  const RecomputeScope* outer;
};

/// Returns the contexts that this thread is inside, outermost first. A checkpoint enters them again
/// for its second run.
inline std::vector<RecomputeContext> recompute_contexts() {
  std::vector<RecomputeContext> entered;
  for (const RecomputeScope* scope = thread_context.recompute_scope; scope != nullptr;
       scope = scope->outer)
    entered.push_back(scope->context);
  std::ranges::reverse(entered);
  return entered;
}

/// Runs `fn` inside the `contexts`, of which the first is outermost.
inline void run_in_contexts(std::span<const RecomputeContext> contexts,
                            absl::FunctionRef<void()> fn) {
  if (contexts.empty()) return fn();
  const RecomputeScope scope = {contexts[0], thread_context.recompute_scope};
  const ScopedValue entered(thread_context.recompute_scope, &scope);
  contexts[0]([&] { run_in_contexts(contexts.subspan(1), fn); });
}

}  // namespace shardtensor::internal
