#pragma once

#include <optional>
#include <vector>

#include "shardtensor/mesh/shard_spec.h"

namespace shardtensor::internal {

/// A spec being derived from another.
struct SpecBuilder {
  /// In `rearrange`: a new dimension, of extent 1.
  static constexpr int kNew = -1;

  explicit SpecBuilder(const ShardSpec& spec);

  /// With the default cuts, unless `piece_lengths` are given.
  SpecBuilder& resize(int dim, int64_t extent, std::vector<int64_t> piece_lengths = {});
  /// Gives the axes that shard `dim` another placement. What that shards gets the default cuts.
  SpecBuilder& unshard(int dim, Placement placement);
  /// Dimension i becomes the old `sources[i]`. No axis shards one that is left out.
  SpecBuilder& rearrange(const std::vector<int>& sources);
  SpecBuilder& remove(int dim);
  /// Every `Partial` becomes `Replicate`.
  SpecBuilder& partial_to_replicate();

  int64_t pieces(int dim) const;
  /// Of the `candidates`, the best to take over the axes that shard `dim`, unless none has more
  /// than one index.
  std::optional<int> best_dim_to_shard(int dim, const std::vector<int>& candidates) const;
  std::vector<int> dims_but(int dim) const;

  ShardSpec spec() const;

  DeviceMesh mesh;
  Shape shape;
  std::vector<Placement> placements;
  /// By dimension. Empty for the default.
  std::vector<std::vector<int64_t>> lengths;
};

bool has_partial(const ShardSpec& spec);

/// `spec` with `Replicate` for every `Partial`.
ShardSpec without_partial(const ShardSpec& spec);

/// `spec`, with `Partial` for each axis that replicates it but shards `work`: the spec of a sum to
/// which each part of that work adds.
ShardSpec summed_over(const ShardSpec& spec, const ShardSpec& work);

ShardSpec replicated_spec(const DeviceMesh& mesh, const Shape& shape);

}  // namespace shardtensor::internal
