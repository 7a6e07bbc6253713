#include "shardtensor/kernels/search.h"

#include <numeric>

#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/gpu/kernels.h"

namespace shardtensor::internal {
namespace {

Found search_on_gpu(const Tensor& points, int64_t first_index, std::span<const double> queries,
                    int64_t most) {
  const Device device = points.device();
  const int64_t dims = points.shape()[1];
  const int64_t count = std::ssize(queries) / (dims + 1);
  Found found;
  if (count == 0) return found;
  const Tensor asked = borrow(const_cast<double*>(queries.data()), {queries.size()}).to(device);
  const Tensor starts = Tensor::empty({count}, DType::kInt64, device);
  Jobs jobs = {JobKernel::kSearch,
               DType::kFloat64,
               count,
               {nullptr, address_of(points), address_of(asked), address_of(starts)},
               {.search = {points.shape()[0], dims, first_index, most}}};
  gpu::launch(jobs, device);
  const std::vector<int64_t> counts = starts.to_vector<int64_t>();
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(found.starts));
  found.neighbors.resize(found.starts.back());
  if (found.neighbors.empty()) return found;

  starts.copy_from(borrow(found.starts.data(), {count}));
  const Tensor on_host = words_of(found.neighbors);
  const Tensor on_gpu = Tensor::empty(on_host.shape(), on_host.dtype(), device);
  jobs.data[Search::kFound] = address_of(on_gpu);
  gpu::launch(jobs, device);
  on_host.copy_from(on_gpu);
  return found;
}

}  // namespace

Tensor words_of(std::vector<Neighbor>& neighbors) {
  return Tensor::borrow(neighbors.data(), DType::kInt64, {neighbors.size(), 2});
}

PointSearch search_among(const Tensor& points, int64_t first_index) {
  const Tensor wide = contiguous(as_dtype(points, DType::kFloat64));
  if (points.device().is_cpu()) return cpu::tree_of(wide, first_index);
  return [=](std::span<const double> queries, int64_t most) {
    return search_on_gpu(wide, first_index, queries, most);
  };
}

}  // namespace shardtensor::internal
