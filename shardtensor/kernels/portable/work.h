#pragma once

// What an operator's CUDA kernel is launched with.

#include "shardtensor/base/gpu/table.h"
#include "shardtensor/kernels/portable/function.h"
#include "shardtensor/kernels/portable/loops.h"

namespace shardtensor::internal::cuda {

/// Elementwise kernels are apart by type, so that simple ones need few registers.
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

/// Returns `fn(kernel)`, with `kernel` as a type.
template <int kFirst = 0, typename Fn>
auto dispatch_work(WorkKernel kernel, Fn fn) {
  if constexpr (kFirst + 1 != kWorkKernelCount) {
    if (static_cast<int>(kernel) != kFirst) return dispatch_work<kFirst + 1>(kernel, fn);
  }
  return fn(std::integral_constant<WorkKernel, static_cast<WorkKernel>(kFirst)>());
}

/// Side 0 is written. A *job* is a place in `jobs`, and one thread's own.
struct KernelArgs {
  /// A side's one element if its `data` is null, or for side 0 a reduction's identity.
  alignas(16) std::byte values[kMostSides][16];
  std::byte* data[kMostSides];
  DType dtypes[kMostSides];
  WorkKernel kernel;
  Function function;
  ReduceOp op;
  JointLoops jobs;
  int64_t job_count;
  /// What a job goes through: the terms of a reduction, a line to scan, or rows to choose from.
  JointLoops terms;
  int64_t term_count;
  /// A reduction's job takes every `lanes`-th term. Side 2's offset is the first.
  int64_t lanes;
};

static_assert(sizeof(KernelArgs) <= 4096);

}  // namespace shardtensor::internal::cuda
