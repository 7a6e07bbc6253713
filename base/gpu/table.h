#pragma once

// What a kernel is launched with.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/strided/loop.h"

namespace shardtensor::internal::cuda {

enum class Kernel : uint8_t { kCopy, kCombine, kCast };
inline constexpr Kernel kLastKernel = Kernel::kCast;

/// Returns `fn(kernel)`, with `kernel` as a type.
template <Kernel kFirst = Kernel::kCopy, typename Fn>
auto dispatch_kernel(Kernel kernel, Fn fn) {
  if constexpr (kFirst != kLastKernel) {
    constexpr auto kNext = static_cast<Kernel>(static_cast<int>(kFirst) + 1);
    if (kernel != kFirst) return dispatch_kernel<kNext>(kernel, fn);
  }
  return fn(std::integral_constant<Kernel, kFirst>());
}

inline constexpr int kThreadsPerBlock = 256;

/// Several loads in flight per thread are what fills a GPU's memory bus.
inline constexpr int kJobsPerThread = 4;

/// One pair of regions. A *job* is a place in `to`, and no two threads have the same one.
struct Task {
  /// A copy's source if `from` is null.
  alignas(16) std::byte value[16];
  std::byte* to;
  const std::byte* from;
  int64_t jobs;
  /// How many elements a job combines.
  int64_t terms;
  uint32_t first_block;
  /// Its loops in the table, innermost first: those over a job's terms, and then those over jobs.
  int32_t first_loop;
  uint8_t term_loops;
  uint8_t job_loops;
  uint8_t unit;  ///< The bytes that a job of a copy moves: 1, 2, 4, 8 or 16.
  DType to_dtype;
  DType from_dtype;
  ReduceOp op;
};

/// Fits the 4 KiB of a kernel's parameters, and holds the 26 boxes of a 3-D halo.
struct Table {
  static constexpr int kTasks = 28;
  static constexpr int kLoops = 90;

  Task tasks[kTasks];
  Loop loops[kLoops];
  int32_t task_count;
  /// In the GPU's memory. Set, and used instead, where the arrays above are too short.
  const Task* more_tasks;
  const Loop* more_loops;
};

static_assert(sizeof(Table) <= 4096);

}  // namespace shardtensor::internal::cuda
