#pragma once

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// The reduction of all of `values`, carried out in `dtype`, as a scalar tensor. It is the identity
/// if there are none.
Tensor reduce_all(ReduceOp op, const Tensor& values, DType dtype);

}  // namespace shardtensor::internal
