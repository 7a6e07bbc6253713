#include "shardtensor/core/spec_builder.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>

#include "shardtensor/core/operator_call.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/sharding/dim_choice.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

SpecBuilder::SpecBuilder(const ShardSpec& spec)
    : mesh(spec.mesh()), shape(spec.shape()), placements(spec.placements()), lengths(shape.size()) {
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (spec.layout().pieces(dim) > 1) lengths[dim] = spec.layout().piece_lengths(dim);
  }
}

SpecBuilder& SpecBuilder::resize(int dim, int64_t extent, std::vector<int64_t> piece_lengths) {
  shape[dim] = extent;
  lengths[dim] = std::move(piece_lengths);
  return *this;
}

SpecBuilder& SpecBuilder::unshard(int dim, Placement placement) {
  if (placement.is_shard() && pieces(dim) > 1) lengths[placement.dim()].clear();
  lengths[dim].clear();
  std::ranges::replace(placements, Shard(dim), placement);
  return *this;
}

SpecBuilder& SpecBuilder::rearrange(const std::vector<int>& sources) {
  Shape extents;
  std::vector<std::vector<int64_t>> cuts;
  for (const int source : sources) {
    extents.push_back(source == kNew ? 1 : shape[source]);
    cuts.push_back(source == kNew ? std::vector<int64_t>() : std::move(lengths[source]));
  }
  for (Placement& placement : placements) {
    if (placement.is_shard())
      placement =
          Shard(static_cast<int>(std::ranges::find(sources, placement.dim()) - sources.begin()));
  }
  shape = extents;
  lengths = std::move(cuts);
  return *this;
}

SpecBuilder& SpecBuilder::remove(int dim) { return rearrange(dims_but(dim)); }

SpecBuilder& SpecBuilder::partial_to_replicate() {
  placements = replace_partial(std::move(placements), Replicate());
  return *this;
}

int64_t SpecBuilder::pieces(int dim) const {
  int64_t count = 1;
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    if (placements[axis] == Shard(dim)) count *= mesh.shape()[axis];
  }
  return count;
}

std::optional<int> SpecBuilder::best_dim_to_shard(int dim,
                                                  const std::vector<int>& candidates) const {
  absl::InlinedVector<DimCandidate, kMaxDims> dims;
  for (const int other : candidates) dims.push_back({other, shape[other], pieces(other)});
  return choose_dim_to_shard(dims, pieces(dim));
}

std::vector<int> SpecBuilder::dims_but(int dim) const {
  std::vector<int> dims;
  for (int other = 0; other < shape.size(); ++other) {
    if (other != dim) dims.push_back(other);
  }
  return dims;
}

ShardSpec SpecBuilder::spec() const {
  return ShardSpec(mesh, Layout(operation(), mesh.state().topology, shape, placements, lengths));
}

bool has_partial(const ShardSpec& spec) {
  return std::ranges::any_of(spec.placements(), &Placement::is_partial);
}

ShardSpec without_partial(const ShardSpec& spec) {
  if (!has_partial(spec)) return spec;
  return ShardSpec(spec.mesh(), spec.shape(), replace_partial(spec.placements(), Replicate()),
                   spec.cuts());
}

ShardSpec summed_over(const ShardSpec& spec, const ShardSpec& work) {
  SpecBuilder builder(spec);
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (builder.placements[axis].is_replicate() && work.placements()[axis].is_shard())
      builder.placements[axis] = Partial();
  }
  return builder.placements == spec.placements() ? spec : builder.spec();
}

ShardSpec replicated_spec(const DeviceMesh& mesh, const Shape& shape) {
  return ShardSpec(mesh, shape, std::vector<Placement>(mesh.shape().size(), Replicate()));
}

}  // namespace shardtensor::internal
