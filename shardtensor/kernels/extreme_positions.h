#pragma once

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Sets `positions` to where `terms` first have their least or greatest value, or a NaN, counted
/// row-major through the dimensions from `first` up to `end`. `positions` is compact and int64, and
/// is left alone if there are no terms.
///
/// Returns false, with nothing done, if the device has no kernel for the dtype.
bool find_extremes(ReduceOp op, const Tensor& positions, const Tensor& terms, int first, int end);

}  // namespace shardtensor::internal
