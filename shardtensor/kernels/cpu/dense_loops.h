#pragma once

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal {

/// A dense loop sets `count` results from dense operands, any of which may be the results' own
/// memory. A result's bits do not depend on its position.
using DenseLoop = void (*)(int64_t count, void* results, const void* const* operands);

/// Returns a loop for 1 element, or for 32 `bytes` of them, which is quick to call and gives
/// the bits that `cpu::dense_loop` does. It returns null if there is none.
DenseLoop single_vector_loop(Function function, DType dtype, int64_t bytes);
/// Returns the plain loop for a function, in a working dtype for which the function is defined.
DenseLoop scalar_loop(Function function, DType dtype);
/// Returns the loop that uses the CPU's widest vectors, or null if there is none.
DenseLoop vector_loop(Function function, DType dtype);
/// Returns a loop for `kClip` whose two bounds are single numbers, or null.
DenseLoop clip_to_numbers_loop(DType dtype);

/// These loops combine `count` dense terms into totals of their widest dtype. `fold` combines all
/// into one total, and `accumulate` combines each into its own. `fold_rows` works as `fold` does,
/// on dense rows that are `row_step` bytes apart.
struct ReduceLoops {
  void (*fold)(int64_t count, void* total, const void* terms) = nullptr;
  void (*accumulate)(int64_t count, void* totals, const void* terms) = nullptr;
  void (*fold_rows)(int64_t rows, int64_t columns, int64_t row_step, void* total,
                    const void* terms) = nullptr;
};

/// Returns the vectorised loops, which are null if there are none for these terms.
ReduceLoops vector_reduce_loops(ReduceOp op, DType terms);

namespace cpu {

/// Returns the fastest loop for a function.
DenseLoop dense_loop(Function function, DType working);
/// Returns the fastest loops for terms that are float32 or of a widest dtype.
ReduceLoops reduce_loops(ReduceOp op, DType terms);

}  // namespace cpu
}  // namespace shardtensor::internal
