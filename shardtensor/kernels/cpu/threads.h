#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <cstdint>

#include "shardtensor/base/export.h"

namespace shardtensor::internal {

SHARDTENSOR_EXPORT int kernel_threads();

/// Lowers a count of threads, each of which allocates `bytes_each`, to what a limit on addresses
/// has room for just now. OpenMP ends the process if it cannot start a thread.
int affordable_threads(int threads, int64_t bytes_each = 0);

/// While this object lives, oneDNN gets `kernel_threads()` threads on the calling thread, or fewer
/// under a low limit on addresses. The constructor throws `kOutOfMemory` if there is no room for
/// them and for oneDNN's own memory.
class OpenMpThreads {
 public:
  OpenMpThreads();
  OpenMpThreads(const OpenMpThreads&) = delete;
  OpenMpThreads& operator=(const OpenMpThreads&) = delete;
  ~OpenMpThreads();

  int count() const { return count_; }

 private:
  int hosts_count_;
  int count_;
};

void run_in_parallel(int64_t count, int64_t most_threads,
                     absl::FunctionRef<void(int64_t, int64_t)> fn);

/// Calls `fn(begin, end)` on ranges that cover [0, count). It uses several threads if the total
/// number of `elements` makes that worthwhile. The results of `fn` must not depend on the ranges.
/// An exception from `fn` reaches the caller.
template <typename Fn>
void parallel_for(int64_t count, int64_t elements, const Fn& fn) {
  constexpr int64_t kLeastElementsPerThread = 1 << 15;
  const int64_t useful = std::min(count, elements / kLeastElementsPerThread);
  useful > 1 ? run_in_parallel(count, useful, fn) : fn(0, count);
}

}  // namespace shardtensor::internal
