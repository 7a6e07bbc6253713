#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <cstdint>

namespace shardtensor::internal {

/// Gives this thread's kernels `cores` cores, unless OMP_NUM_THREADS says how many.
void set_kernel_cores(int cores);
int kernel_threads();

/// While it lives, a library that uses OpenMP on this thread gets `kernel_threads()`.
class OpenMpThreads {
 public:
  OpenMpThreads();
  OpenMpThreads(const OpenMpThreads&) = delete;
  OpenMpThreads& operator=(const OpenMpThreads&) = delete;
  ~OpenMpThreads();

 private:
  int hosts_count_;
};

void run_in_parallel(int64_t count, int64_t most_threads,
                     absl::FunctionRef<void(int64_t, int64_t)> fn);

/// Calls `fn(begin, end)` on ranges that cover [0, count), on several threads if that is worth it
/// for so many `elements` in all. `fn` does not throw, and its results do not depend on the ranges.
template <typename Fn>
void parallel_for(int64_t count, int64_t elements, const Fn& fn) {
  constexpr int64_t kLeastElementsPerThread = 1 << 15;
  const int64_t useful = std::min(count, elements / kLeastElementsPerThread);
  useful > 1 ? run_in_parallel(count, useful, fn) : fn(0, count);
}

}  // namespace shardtensor::internal
