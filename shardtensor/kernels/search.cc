#include "shardtensor/kernels/search.h"

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

Tensor words_of(std::vector<Neighbor>& neighbors) {
  return Tensor::borrow(neighbors.data(), DType::kInt64, {neighbors.size(), 2});
}

PointSearch search_among(const Tensor& points, const std::vector<double>& periods) {
  return kernels_for(points.device())
      .search_among(contiguous(as_dtype(points, DType::kFloat64)), periods);
}

}  // namespace shardtensor::internal
