#pragma once

// These are the arguments of the kernels that loop over strided operands.

#include "shardtensor/base/gpu/table.h"
#include "shardtensor/kernels/portable/function.h"
#include "shardtensor/kernels/portable/loops.h"

namespace shardtensor::internal::cuda {

enum class WorkKernel : uint8_t {
  kApplySigned,
  kApplyUnsigned,
  kApplyFloat32,
  kApplyFloat64,
  kApplyComplex,
  kIndices,
  kReduce,
  kScan,
  kTake,
  kAddRows,
};

inline constexpr int kWorkKernelCount = static_cast<int>(WorkKernel::kAddRows) + 1;

template <int kFirst = 0, typename Fn>
auto dispatch_work(WorkKernel kernel, Fn fn) {
  if constexpr (kFirst + 1 != kWorkKernelCount) {
    if (static_cast<int>(kernel) != kFirst) return dispatch_work<kFirst + 1>(kernel, fn);
  }
  return fn(std::integral_constant<WorkKernel, static_cast<WorkKernel>(kFirst)>());
}

/// Operand 0 is the one that a kernel writes. Each work item is one position of the `items` loops,
/// and belongs to one thread.
struct KernelArgs {
  /// If an operand's `data` is null, this is its only element. For operand 0, it is a reduction's
  /// identity.
  alignas(16) std::byte values[kMostSides][16];
  std::byte* data[kMostSides];
  DType dtypes[kMostSides];
  WorkKernel kernel;
  Function function;
  ReduceOp op;
  JointLoops jobs;
  int64_t job_count;
  /// Each work item runs these loops: over the terms of a reduction, along a line to scan, or over
  /// the rows to choose from.
  JointLoops terms;
  int64_t term_count;
  /// A reduction's work item takes every `lanes`-th term, starting at the offset of operand 2.
  int64_t lanes;
};

static_assert(sizeof(KernelArgs) <= 4096);

}  // namespace shardtensor::internal::cuda
