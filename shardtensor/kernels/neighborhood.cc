#include "shardtensor/kernels/neighborhood.h"

#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/gpu/kernels.h"

namespace shardtensor::internal {
namespace {

using Pass = Neighborhoods::Pass;

Tensor like(const Tensor& other) {
  return Tensor::empty(other.shape(), other.dtype(), other.device());
}

void run(const Jobs& jobs, Device device) {
  device.is_cpu() ? cpu::attend_to_neighbors(jobs) : gpu::launch(jobs, device);
}

}  // namespace

NeighborhoodTile::NeighborhoodTile(const Neighborhoods& geometry, const Tensor& queries,
                                   const Tensor& keys, const Tensor& values)
    : geometry_(geometry),
      queries_(contiguous(queries)),
      keys_(contiguous(keys)),
      values_(contiguous(values)),
      weights_(per_query(geometry.lines[0].kernel * geometry.lines[1].kernel *
                         geometry.lines[2].kernel)) {}

Tensor NeighborhoodTile::per_query(int64_t width) const {
  return Tensor::empty(with_extent(queries_.shape(), queries_.ndim() - 1, width), queries_.dtype(),
                       queries_.device());
}

Jobs NeighborhoodTile::jobs_for(Neighborhoods::Pass pass, const Tensor& out) const {
  Jobs jobs = {JobKernel::kNeighborhoods,
               out.dtype(),
               without_dim(out.shape(), out.ndim() - 1).numel(),
               {address_of(out), address_of(queries_), address_of(keys_), address_of(values_),
                address_of(weights_)},
               {.neighborhoods = geometry_}};
  jobs.neighborhoods.pass = pass;
  return jobs;
}

Tensor NeighborhoodTile::attend() const {
  Tensor out = per_query(geometry_.value_width);
  run(jobs_for(Pass::kForward, out), out.device());
  return out;
}

std::array<Tensor, 3> NeighborhoodTile::gradients(const Tensor& of_result) const {
  const Tensor gradient = contiguous(of_result);
  const Tensor slopes = like(weights_);
  std::array results = {like(queries_), like(keys_), like(values_)};
  for (const Neighborhoods::Pass pass : {Pass::kToQueries, Pass::kToKeys}) {
    Jobs jobs = jobs_for(pass, results[pass == Pass::kToQueries ? 0 : 1]);
    jobs.data[Neighborhoods::kGradient] = address_of(gradient);
    jobs.data[Neighborhoods::kSlopes] = address_of(slopes);
    jobs.data[Neighborhoods::kValueGradient] = address_of(results[2]);
    run(jobs, gradient.device());
  }
  return results;
}

}  // namespace shardtensor::internal
