#pragma once

// Linux puts a page on the NUMA node of the thread that first touches it. Kernels give each thread
// an equal, consecutive share of a tensor, so fresh memory is touched in the same shares.

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>

namespace shardtensor::internal {

/// Such a function calls `fn(begin, end)` on equal ranges that cover [0, count), each on one of at
/// most `most_threads` threads.
using ParallelRunner = void (*)(int64_t count, int64_t most_threads,
                                absl::FunctionRef<void(int64_t, int64_t)> fn);

/// Makes `for_each_share` use the threads of `runner`, and returns the runner that it had. The
/// CPU's kernels call this at start-up.
ParallelRunner set_page_threads(ParallelRunner runner);

/// Calls `fn(begin, end)` on ranges that cover [0, capacity), each on the thread that would work on
/// that part of a tensor of `bytes`. The ranges meet at multiples of `page_bytes`. The pool's lock
/// may be held, so `fn` must not allocate or throw.
void for_each_share(int64_t bytes, int64_t capacity, int64_t page_bytes,
                    absl::FunctionRef<void(int64_t, int64_t)> fn);

/// Gives pages to fresh memory, which starts on a page. Returns false if the system has none.
bool touch_pages(std::byte* memory, int64_t bytes);

int64_t system_page_bytes();

/// Returns whether a system with such pages has huge pages of `kHugePage` bytes. With pages of 64
/// KiB, as on many Arm machines, a huge page has 512 MiB.
bool has_usual_huge_pages(int64_t page_bytes);

}  // namespace shardtensor::internal
