#include "shardtensor/kernels/cpu/threads.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>
#include <string_view>

#include "shardtensor/base/memory/first_touch.h"
#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/base/util/fork.h"
#include "shardtensor/base/util/openmp.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_OPENMP
#include <omp.h>
#endif

namespace shardtensor::internal {
namespace {

#if !SHARDTENSOR_WITH_OPENMP
// oneDNN may still bring OpenMP into the process, and would then take every core.
int omp_get_max_threads() {
  static const auto kGet = openmp_function<int()>("omp_get_max_threads");
  return kGet != nullptr ? kGet() : 1;
}

void omp_set_num_threads(int count) {
  static const auto kSet = openmp_function<void(int)>("omp_set_num_threads");
  if (kSet != nullptr) kSet(count);
}
#endif

// The C library reserves this much for the heap of each thread that allocates.
constexpr int64_t kThreadHeapBytes = 64 << 20;
// This much is kept free for oneDNN, which can crash if it gets no memory for the code that it
// generates.
constexpr int64_t kOneDnnBytes = 32 << 20;

// `depth_of_threads` is the `fork_depth` at which kernels first ran on threads. A forked child
// would wait forever for the threads that OpenMP kept in its parent.
constexpr int kNoThreadsYet = -1;
std::atomic<int> depth_of_threads = kNoThreadsYet;

void note_threads() { depth_of_threads.store(fork_depth(), std::memory_order_relaxed); }

// OpenMP's variables give a number of KiB, or a number and one of the units B, K, M and G.
int64_t openmp_stack_bytes() {
  for (const char* name : {"OMP_STACKSIZE", "GOMP_STACKSIZE"}) {
    const char* text = std::getenv(name);
    char* unit = nullptr;
    const int64_t number = text != nullptr ? std::strtoll(text, &unit, 10) : 0;
    if (number <= 0 || number > INT32_MAX) continue;
    while (*unit == ' ') ++unit;
    const size_t power = std::string_view("bkmg").find(absl::ascii_tolower(*unit));
    return number << (10 * (power == std::string_view::npos ? 1 : power));
  }
  return thread_stack_bytes();
}

int64_t bytes_per_thread() {
  static const int64_t kBytes = openmp_stack_bytes() + kThreadHeapBytes;
  return kBytes;
}

[[maybe_unused]] const ParallelRunner kEarlierPageThreads = set_page_threads(run_in_parallel);

}  // namespace

int kernel_threads() {
#if SHARDTENSOR_WITH_OPENMP
  static const bool is_chosen = std::getenv("OMP_NUM_THREADS") != nullptr;
  const int depth = depth_of_threads.load(std::memory_order_relaxed);
  if (omp_in_parallel() != 0 || (depth != kNoThreadsYet && depth != fork_depth())) return 1;
  return is_chosen ? omp_get_max_threads()
                   : std::min(thread_context.kernel_cores, omp_get_max_threads());
#else
  return 1;
#endif
}

int affordable_threads(int threads, int64_t bytes_each) {
  if (threads == 1 || address_limit() == kNoLimit) return threads;
  threads = threads_within_address_limit(threads, bytes_per_thread());
  while (threads > 1 && !can_map(threads * (bytes_per_thread() + bytes_each))) threads /= 2;
  return threads;
}

// oneDNN's rounding depends on the number of threads, so that number must not depend on how much
// memory is free.
OpenMpThreads::OpenMpThreads()
    : hosts_count_(omp_get_max_threads()),
      count_(threads_within_address_limit(kernel_threads(), bytes_per_thread())) {
  require_addresses(kOneDnnBytes + (count_ - 1) * bytes_per_thread(), "oneDNN");
  if (count_ > 1) note_threads();
  omp_set_num_threads(count_);
}

OpenMpThreads::~OpenMpThreads() { omp_set_num_threads(hosts_count_); }

void run_in_parallel(int64_t count, int64_t most_threads,
                     absl::FunctionRef<void(int64_t, int64_t)> fn) {
  const int threads =
      affordable_threads(static_cast<int>(std::min<int64_t>(most_threads, kernel_threads())));
  if (threads == 1) return fn(0, count);
  note_threads();
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
#if SHARDTENSOR_WITH_OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
  for (int part = 0; part < threads; ++part) {
    try {
      fn(count * part / threads, count * (part + 1) / threads);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  }
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::bad_alloc&) {
    fail_out_of_memory(0, "a thread's working arrays");
  }
}

}  // namespace shardtensor::internal
