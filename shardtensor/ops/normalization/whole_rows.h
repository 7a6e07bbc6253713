#pragma once

#include "shardtensor/kernels/cpu/row_norms.h"
#include "shardtensor/ops/reduce/reduction.h"

namespace shardtensor::internal {

/// Returns whether the kernels of row_norms.h can serve a reduction of values of `dtype`. That
/// needs the last dimensions, whole on each rank. The answer is the same on all ranks.
inline bool reduces_whole_rows(const Reduction& reduction, DType dtype) {
  const ShardSpec& spec = reduction.spec();
  const int ndim = spec.shape().size();
  const int first = ndim - static_cast<int>(reduction.dims().size());
  if (!spec.mesh().device().is_cpu() || !cpu::suits_row_norms(dtype, reduction.count()) ||
      reduction.dims()[0] != first)
    return false;
  // The totals of a single row are replicated, so every rank has to have that row.
  const bool is_one_row = spec.shape().numel() == reduction.count();
  for (int dim = is_one_row ? 0 : first; dim < ndim; ++dim) {
    if (spec.layout().pieces(dim) > 1) return false;
  }
  return true;
}

}  // namespace shardtensor::internal
