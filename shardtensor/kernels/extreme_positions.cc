#include "shardtensor/kernels/extreme_positions.h"

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

bool find_extremes(ReduceOp op, const Tensor& positions, const Tensor& terms, int first, int end) {
  if (terms.numel() == 0) return true;
  const auto kernel = kernels_for(terms.device()).find_extremes;
  if (kernel == nullptr) return false;
  Shape shape = {1, 1, 1};
  for (int dim = 0; dim < terms.ndim(); ++dim)
    shape[int{dim >= first} + int{dim >= end}] *= terms.shape()[dim];
  return kernel(op, positions, reshaped(terms, shape));
}

}  // namespace shardtensor::internal
