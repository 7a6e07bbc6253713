#pragma once

// This is what one thread does in the kernels that copy, combine and cast regions.

#include <cstdint>

#include "shardtensor/base/gpu/table.h"
#include "shardtensor/base/strided/element_math.h"

// Left to itself, nvcc unrolls the wrong loop of a copy, and spills its values to local memory.
#ifdef __CUDA_ARCH__
#define SHARDTENSOR_PRAGMA(text) _Pragma(#text)
#define SHARDTENSOR_UNROLL(times) SHARDTENSOR_PRAGMA(unroll times)
#else
#define SHARDTENSOR_UNROLL(times)
#endif

namespace shardtensor::internal::cuda {

struct Offsets {
  int64_t to = 0;
  int64_t from = 0;
};

template <typename Index>
SHARDTENSOR_FN SHARDTENSOR_INLINE Offsets offsets_by(const Loop* loops, int count, Index index) {
  Offsets offsets;
  SHARDTENSOR_UNROLL(1)
  for (int loop = 0; loop < count; ++loop) {
    const Index outer = loop + 1 == count ? 0 : index / static_cast<Index>(loops[loop].extent);
    const auto place = static_cast<int64_t>(index - outer * static_cast<Index>(loops[loop].extent));
    offsets.to += place * loops[loop].to_step;
    offsets.from += place * loops[loop].from_step;
    index = outer;
  }
  return offsets;
}

/// Returns the offsets of position `index` among the `total` positions of some loops. It uses 32
/// bits where it can, since a GPU divides those much faster than 64.
SHARDTENSOR_FN SHARDTENSOR_INLINE Offsets offsets_of(const Loop* loops, int count, int64_t index,
                                                     int64_t total) {
  return total <= INT32_MAX ? offsets_by(loops, count, static_cast<uint32_t>(index))
                            : offsets_by(loops, count, index);
}

template <typename T>
SHARDTENSOR_FN T& element_at(const std::byte* data, int64_t offset) {
  return *reinterpret_cast<T*>(const_cast<std::byte*>(data) + offset);
}

struct alignas(16) SixteenBytes {
  uint64_t low;
  uint64_t high;
};

template <typename Unit>
SHARDTENSOR_FN void copy_jobs(const Task& task, const Loop* loops, int64_t first) {
  const std::byte* from = task.from != nullptr ? task.from : task.value;
  Unit held[kJobsPerThread] = {};
  int64_t targets[kJobsPerThread] = {};
  SHARDTENSOR_UNROLL(kJobsPerThread)
  for (int turn = 0; turn < kJobsPerThread; ++turn) {
    const int64_t job = first + turn * kThreadsPerBlock;
    if (job >= task.jobs) continue;
    const Offsets offsets = offsets_of(loops, task.job_loops, job, task.jobs);
    held[turn] = element_at<Unit>(from, offsets.from);
    targets[turn] = offsets.to;
  }
  SHARDTENSOR_UNROLL(kJobsPerThread)
  for (int turn = 0; turn < kJobsPerThread; ++turn) {
    if (first + turn * kThreadsPerBlock < task.jobs) {
      element_at<Unit>(task.to, targets[turn]) = held[turn];
    }
  }
}

SHARDTENSOR_FN inline void copy_in_units(const Task& task, const Loop* loops, int64_t first) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  switch (task.unit) {
    case 1:
      return copy_jobs<uint8_t>(task, loops, first);
    case 2:
      return copy_jobs<uint16_t>(task, loops, first);
    case 4:
      return copy_jobs<uint32_t>(task, loops, first);
    case 8:
      return copy_jobs<uint64_t>(task, loops, first);
    default:
      return copy_jobs<SixteenBytes>(task, loops, first);
  }
  // NOLINTEND(bugprone-branch-clone)
}

template <typename T>
SHARDTENSOR_FN T combined_by(ReduceOp op, T a, T b) {
  return dispatch_op(op, [=](auto chosen) { return combined<decltype(chosen)::value>(a, b); });
}

/// Calls `fn` with the zero of the type that holds every value of `dtype`.
template <typename Fn>
SHARDTENSOR_FN void dispatch_widest(DType dtype, Fn fn) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  if (dtype >= DType::kComplex64) return fn(Complex<double>());
  if (dtype >= DType::kFloat16) return fn(double());
  if (dtype >= DType::kUInt8) return fn(uint64_t());
  fn(int64_t());
  // NOLINTEND(bugprone-branch-clone)
}

template <typename Wide>
SHARDTENSOR_FN Wide load_as(DType dtype, const std::byte* data) {
  return dispatch_element(dtype, [=](auto zero) {
    using T = decltype(zero);
    return converted<Wide>(converted<Widest<T>>(element_at<T>(data, 0)));
  });
}

template <typename Wide>
SHARDTENSOR_FN void store_as(DType dtype, std::byte* data, Wide value) {
  dispatch_element(dtype, [=](auto zero) {
    element_at<decltype(zero)>(data, 0) = converted<decltype(zero)>(value);
  });
}

SHARDTENSOR_FN inline void combine_job(const Task& task, const Loop* loops, int64_t job) {
  const Offsets own = offsets_of(loops + task.term_loops, task.job_loops, job, task.jobs);
  dispatch_element(task.to_dtype, [&](auto zero) {
    using T = decltype(zero);
    T total = element_at<T>(task.to, own.to);
    for (int64_t term = 0; term < task.terms; ++term) {
      const int64_t offset = own.from + offsets_by(loops, task.term_loops, term).from;
      total = combined_by(task.op, total, element_at<T>(task.from, offset));
    }
    element_at<T>(task.to, own.to) = total;
  });
}

SHARDTENSOR_FN inline void cast_job(const Task& task, const Loop* loops, int64_t job) {
  const Offsets offsets = offsets_of(loops, task.job_loops, job, task.jobs);
  dispatch_widest(task.from_dtype, [&](auto zero) {
    store_as(task.to_dtype, task.to + offsets.to,
             load_as<decltype(zero)>(task.from_dtype, task.from + offsets.from));
  });
}

template <Kernel kKernel>
SHARDTENSOR_FN void run_thread(const Table& table, uint32_t block, uint32_t thread) {
  const Task* tasks = table.more_tasks != nullptr ? table.more_tasks : table.tasks;
  int low = 0;
  for (int high = table.task_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tasks[middle].first_block <= block ? low : high) = middle;
  }
  const Task& task = tasks[low];
  const Loop* loops =
      (table.more_tasks != nullptr ? table.more_loops : table.loops) + task.first_loop;
  constexpr int64_t kJobsPerBlock = kThreadsPerBlock * kJobsPerThread;
  const int64_t first = (block - task.first_block) * kJobsPerBlock + thread;

  if constexpr (kKernel == Kernel::kCopy) {
    copy_in_units(task, loops, first);
  } else {
    for (int64_t job = first; job < first + kJobsPerBlock && job < task.jobs;
         job += kThreadsPerBlock) {
      if constexpr (kKernel == Kernel::kCombine) combine_job(task, loops, job);
      if constexpr (kKernel == Kernel::kCast) cast_job(task, loops, job);
    }
  }
}

}  // namespace shardtensor::internal::cuda
