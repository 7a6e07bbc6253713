#pragma once

// This is what one thread does in the kernels that copy, combine and cast regions.

#include <cstdint>

#include "shardtensor/base/gpu/task_table.h"
#include "shardtensor/base/strided/element_math.h"

// Left to itself, nvcc unrolls the wrong loop of a copy, and spills its values to local memory.
#ifdef __CUDA_ARCH__
#define SHARDTENSOR_PRAGMA(text) _Pragma(#text)
#define SHARDTENSOR_UNROLL(times) SHARDTENSOR_PRAGMA(unroll times)
#else
#define SHARDTENSOR_UNROLL(times)
#endif

namespace shardtensor::internal::cuda {

/// A position of some loops is this many bytes into each of their operands.
template <int kOperands = kMaxLoopOperands>
struct Position {
  int64_t offsets[kOperands] = {};
};

template <int kOperands, typename Index>
SHARDTENSOR_FN SHARDTENSOR_INLINE Position<kOperands> position_by(const Loop<kOperands>* loops,
                                                                  int count, Index index) {
  Position<kOperands> position;
  SHARDTENSOR_UNROLL(1)
  for (int depth = 0; depth < count; ++depth) {
    const Loop<kOperands>& loop = loops[depth];
    const Index outer = depth + 1 == count ? 0 : index / static_cast<Index>(loop.extent);
    const auto steps = static_cast<int64_t>(index - outer * static_cast<Index>(loop.extent));
    for (int operand = 0; operand < kOperands; ++operand)
      position.offsets[operand] += steps * loop.steps[operand];
    index = outer;
  }
  return position;
}

/// Returns position `index` among the `total` positions of some loops. It uses 32 bits where it
/// can, since a GPU divides those much faster than 64.
template <int kOperands>
SHARDTENSOR_FN SHARDTENSOR_INLINE Position<kOperands> position_of(const Loop<kOperands>* loops,
                                                                  int count, int64_t index,
                                                                  int64_t total) {
  return total <= INT32_MAX ? position_by(loops, count, static_cast<uint32_t>(index))
                            : position_by(loops, count, index);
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
SHARDTENSOR_FN void copy_items(const Task& task, const Loop<2>* loops, int64_t first) {
  const std::byte* from = task.from != nullptr ? task.from : task.value;
  Unit held[kItemsPerThread] = {};
  int64_t targets[kItemsPerThread] = {};
  SHARDTENSOR_UNROLL(kItemsPerThread)
  for (int turn = 0; turn < kItemsPerThread; ++turn) {
    const int64_t item = first + turn * kThreadsPerBlock;
    if (item >= task.item_count) continue;
    const Position<2> position = position_of(loops, task.item_loops, item, task.item_count);
    held[turn] = element_at<Unit>(from, position.offsets[1]);
    targets[turn] = position.offsets[0];
  }
  SHARDTENSOR_UNROLL(kItemsPerThread)
  for (int turn = 0; turn < kItemsPerThread; ++turn) {
    if (first + turn * kThreadsPerBlock < task.item_count) {
      element_at<Unit>(task.to, targets[turn]) = held[turn];
    }
  }
}

SHARDTENSOR_FN inline void copy_in_units(const Task& task, const Loop<2>* loops, int64_t first) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  switch (task.unit) {
    case 1:
      return copy_items<uint8_t>(task, loops, first);
    case 2:
      return copy_items<uint16_t>(task, loops, first);
    case 4:
      return copy_items<uint32_t>(task, loops, first);
    case 8:
      return copy_items<uint64_t>(task, loops, first);
    default:
      return copy_items<SixteenBytes>(task, loops, first);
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

SHARDTENSOR_FN inline void combine_item(const Task& task, const Loop<2>* loops, int64_t item) {
  const Position<2> position =
      position_of(loops + task.term_loops, task.item_loops, item, task.item_count);
  dispatch_element(task.to_dtype, [&](auto zero) {
    using T = decltype(zero);
    T total = element_at<T>(task.to, position.offsets[0]);
    for (int64_t term = 0; term < task.terms; ++term) {
      const int64_t offset =
          position.offsets[1] + position_by(loops, task.term_loops, term).offsets[1];
      total = combined_by(task.op, total, element_at<T>(task.from, offset));
    }
    element_at<T>(task.to, position.offsets[0]) = total;
  });
}

SHARDTENSOR_FN inline void cast_item(const Task& task, const Loop<2>* loops, int64_t item) {
  const Position<2> position = position_of(loops, task.item_loops, item, task.item_count);
  dispatch_widest(task.from_dtype, [&](auto zero) {
    store_as(task.to_dtype, task.to + position.offsets[0],
             load_as<decltype(zero)>(task.from_dtype, task.from + position.offsets[1]));
  });
}

template <Kernel kKernel>
SHARDTENSOR_FN void run_task_thread(const TaskTable& table, uint32_t block, uint32_t thread) {
  const Task* tasks = table.more_tasks != nullptr ? table.more_tasks : table.tasks;
  int low = 0;
  for (int high = table.task_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tasks[middle].first_block <= block ? low : high) = middle;
  }
  const Task& task = tasks[low];
  const Loop<2>* loops =
      (table.more_tasks != nullptr ? table.more_loops : table.loops) + task.first_loop;
  constexpr int64_t kItemsPerBlock = kThreadsPerBlock * kItemsPerThread;
  const int64_t first = (block - task.first_block) * kItemsPerBlock + thread;

  if constexpr (kKernel == Kernel::kCopy) {
    copy_in_units(task, loops, first);
  } else {
    for (int64_t item = first; item < first + kItemsPerBlock && item < task.item_count;
         item += kThreadsPerBlock) {
      if constexpr (kKernel == Kernel::kCombine) combine_item(task, loops, item);
      if constexpr (kKernel == Kernel::kCast) cast_item(task, loops, item);
    }
  }
}

}  // namespace shardtensor::internal::cuda
