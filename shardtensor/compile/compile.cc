#include "shardtensor/compile/compile.h"

#include <bit>

#include "shardtensor/core/lazy_evaluator.h"

namespace shardtensor::internal {

void run_compiled(uint64_t earlier_calls, void (*run)(void*), void* body) {
  const LazyScope scope(LazyScope::kDefer);
  // A function that writes through a pointer mostly does so at every call, so the first calls and
  // ever rarer later ones are enough to find that out.
  if (std::has_single_bit(earlier_calls + 1)) scope.check_all_elements();
  scope.run([&] { run(body); });
}

}  // namespace shardtensor::internal
