#pragma once

#include <optional>
#include <vector>

#include "shardtensor/mesh/shard_spec.h"

namespace shardtensor::internal {

/// Derives a new spec from an existing one.
struct SpecBuilder {
  /// In `rearrange`, this stands for a new dimension of extent 1.
  static constexpr int kNew = -1;

  explicit SpecBuilder(const ShardSpec& spec);

  /// Sets the extent of `dim`, which gets the default cuts unless `piece_lengths` are given.
  SpecBuilder& resize(int dim, int64_t extent, std::vector<int64_t> piece_lengths = {});
  /// Gives the axes that shard `dim` another placement. The dimension that the new placement
  /// shards, if any, gets the default cuts.
  SpecBuilder& unshard(int dim, Placement placement);
  /// Dimension i becomes the old `sources[i]`. No axis may shard a dimension that is left out.
  SpecBuilder& rearrange(const std::vector<int>& sources);
  SpecBuilder& remove(int dim);
  /// Every `Partial` becomes `Replicate`.
  SpecBuilder& partial_to_replicate();

  int64_t pieces(int dim) const;
  /// Returns the candidate that is best suited to take over the axes that shard `dim`, or nothing
  /// if none has more than one index.
  std::optional<int> best_dim_to_shard(int dim, const std::vector<int>& candidates) const;
  std::vector<int> dims_but(int dim) const;

  ShardSpec spec() const;

  DeviceMesh mesh;
  Shape shape;
  std::vector<Placement> placements;
  /// These are the shard lengths along each dimension. An empty list means the default cuts.
  std::vector<std::vector<int64_t>> lengths;
};

bool has_partial(const ShardSpec& spec);

/// Returns `spec` with `Replicate` for every `Partial`.
ShardSpec without_partial(const ShardSpec& spec);

/// Returns `spec` with `Partial` for each axis that replicates it but shards `work`. This is the
/// spec of a sum to which each shard of that work contributes.
ShardSpec summed_over(const ShardSpec& spec, const ShardSpec& work);

ShardSpec replicated_spec(const DeviceMesh& mesh, const Shape& shape);

}  // namespace shardtensor::internal
