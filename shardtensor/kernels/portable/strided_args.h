#pragma once

// These are the arguments of the kernels that loop over strided operands.

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/strided/loop_nest.h"
#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal::cuda {

/// Operand 0 is the one that a kernel writes. Each work item is one position of the `items` loops,
/// and belongs to one thread.
struct StridedArgs {
  /// If an operand's `data` is null, this is its only element. For operand 0, it is a reduction's
  /// identity.
  alignas(16) std::byte values[kMaxLoopOperands][16];
  std::byte* data[kMaxLoopOperands];
  DType dtypes[kMaxLoopOperands];
  Function function;
  ReduceOp op;
  LoopNest<> items;
  int64_t item_count;
  /// Each work item runs these loops: over the terms of a reduction, along a line to scan, or over
  /// the rows to choose from.
  LoopNest<> terms;
  int64_t term_count;
  /// A reduction's work item takes every `lanes`-th term, starting at the offset of operand 2.
  int64_t lanes;
};

static_assert(sizeof(StridedArgs) <= 4096);

}  // namespace shardtensor::internal::cuda
