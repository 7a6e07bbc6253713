#include "shardtensor/kernels/neighborhood.h"

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {
namespace {

using Pass = Neighborhoods::Pass;

Tensor like(const Tensor& other) {
  return Tensor::empty(other.shape(), other.dtype(), other.device());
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

CompactArgs<Neighborhoods> NeighborhoodTile::args_for(Neighborhoods::Pass pass,
                                                      const Tensor& out) const {
  CompactArgs<Neighborhoods> args = {out.device(),
                                     out.dtype(),
                                     without_dim(out.shape(), out.ndim() - 1).numel(),
                                     {address_of(out), address_of(queries_), address_of(keys_),
                                      address_of(values_), address_of(weights_)},
                                     geometry_};
  args.operation.pass = pass;
  return args;
}

Tensor NeighborhoodTile::attend() const {
  Tensor out = per_query(geometry_.value_width);
  kernels_for(out.device()).attend_to_neighbors(args_for(Pass::kForward, out));
  return out;
}

std::array<Tensor, 3> NeighborhoodTile::gradients(const Tensor& of_result) const {
  const Tensor gradient = contiguous(of_result);
  const Tensor d_scores = like(weights_);
  std::array results = {like(queries_), like(keys_), like(values_)};
  for (const Neighborhoods::Pass pass : {Pass::kToQueries, Pass::kToKeys}) {
    CompactArgs<Neighborhoods> args = args_for(pass, results[pass == Pass::kToQueries ? 0 : 1]);
    args.data[Neighborhoods::kGradient] = address_of(gradient);
    args.data[Neighborhoods::kScoreGradients] = address_of(d_scores);
    args.data[Neighborhoods::kValueGradient] = address_of(results[2]);
    kernels_for(gradient.device()).attend_to_neighbors(args);
  }
  return results;
}

}  // namespace shardtensor::internal
