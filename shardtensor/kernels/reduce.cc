#include "shardtensor/kernels/reduce.h"

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

Tensor fresh_totals(ReduceOp op, const Shape& shape, DType dtype, Device device) {
  Tensor totals = Tensor::empty(shape, widest(dtype), device);
  totals.fill(identity(op, dtype));
  return totals;
}

void reduce_into(ReduceOp op, const Tensor& totals, const Tensor& terms) {
  if (terms.numel() != 0) kernels_for(terms.device()).reduce_into(op, totals, terms);
}

void scan(const Tensor& out, const Tensor& terms, int dim, const Tensor& start) {
  if (out.numel() == 0) return;
  kernels_for(out.device()).scan(out, terms, dim, start);
}

}  // namespace shardtensor::internal
