#include "shardtensor/compile/compile.h"

#include <bit>

#include "shardtensor/core/lazy_evaluator.h"

namespace shardtensor::internal {

void run_compiled(uint64_t earlier_calls, void (*run)(void*), void* body) {
  const LazyScope scope(LazyScope::kDefer);
  // Only this finds a write that is undone before the flush. A function that makes such writes
  // mostly does so at every call.
  if (std::has_single_bit(earlier_calls + 1)) scope.check_every_read();
  scope.run([&] { run(body); });
}

}  // namespace shardtensor::internal
