#include "shardtensor/compile/compile.h"

#include <bit>

#include "shardtensor/core/lazy_evaluator.h"

namespace shardtensor::internal {

void run_compiled(uint64_t earlier_calls, void (*run)(void*), void* body) {
  // Only a check at every read finds a write that is undone before the flush. A function that makes
  // such writes mostly does so at every call.
  const PointerCheck check =
      std::has_single_bit(earlier_calls + 1) ? PointerCheck::kAtEveryRead : PointerCheck::kAtFlush;
  LazyScope(LazyScope::kDefer, check).run([&] { run(body); });
}

}  // namespace shardtensor::internal
