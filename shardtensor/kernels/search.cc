#include "shardtensor/kernels/search.h"

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

Tensor words_of(std::vector<Neighbor>& neighbors) {
  return Tensor::borrow(neighbors.data(), DType::kInt64, {neighbors.size(), 2});
}

PointSearch search_among(const Tensor& points, int64_t first_index) {
  return kernels_for(points.device())
      .search_among(contiguous(as_dtype(points, DType::kFloat64)), first_index);
}

}  // namespace shardtensor::internal
