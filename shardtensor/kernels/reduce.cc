#include "shardtensor/kernels/reduce.h"

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/gpu/kernels.h"

namespace shardtensor::internal {

Tensor fresh_totals(ReduceOp op, const Shape& shape, DType dtype, Device device) {
  Tensor totals = Tensor::empty(shape, widest(dtype), device);
  totals.fill(identity(op, dtype));
  return totals;
}

void reduce_into(ReduceOp op, const Tensor& totals, const Tensor& terms) {
  if (terms.numel() != 0)
    (terms.device().is_cpu() ? cpu::reduce_into : gpu::reduce_into)(op, totals, terms);
}

void scan(const Tensor& out, const Tensor& terms, int dim, const Tensor& start) {
  if (out.numel() == 0) return;
  out.device().is_cpu() ? cpu::scan(out, terms, start) : gpu::scan(out, terms, dim, start);
}

}  // namespace shardtensor::internal
