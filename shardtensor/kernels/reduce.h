#pragma once

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Returns totals of no terms yet, in the widest dtype for terms of `dtype`.
Tensor fresh_totals(ReduceOp op, const Shape& shape, DType dtype, Device device);

/// Combines `terms` into `totals`. The totals have a widest dtype and the shape of the terms, but
/// with 1 for each extent to reduce. The result's bits depend on shapes and strides, and not on
/// threads.
void reduce_into(ReduceOp op, const Tensor& totals, const Tensor& terms);

/// Sets `out` to the running sums of `terms` along `dim`. The sums begin from `start`, whose extent
/// along `dim` is 1, and are computed in its dtype, which is a widest one.
void scan(const Tensor& out, const Tensor& terms, int dim, const Tensor& start);

}  // namespace shardtensor::internal
