#pragma once

#include <span>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/planner/routes/index_map.h"

namespace shardtensor::internal {

/// A `View` describes any sequence of slices, permutations, squeezes and unsqueezes as one value.
struct View {
  /// Makes the view of a whole tensor of the shape `base`.
  explicit View(const Shape& base);

  View& narrow(int dim, int64_t start, int64_t count, int64_t step = 1);
  /// Works like `SpecBuilder::rearrange`. A dimension that is left out must have one index.
  View& rearrange(const std::vector<int>& old_dims);

  /// Returns the view that results from applying `outer` to this one.
  View then(const View& outer) const;
  /// Returns the view of the same elements that keeps the dimensions of the base.
  View window() const;

  /// Returns whether the view skips indices between those that it has.
  bool has_steps() const;
  /// Returns the map from the indices of the view to those of the base.
  IndexMap map() const;
  /// Returns the map from the indices of the base to those of a view that has no steps.
  IndexMap inverse_map() const;

  uint64_t hash() const;

  /// These three have one entry per dimension of the base.
  Shape starts;
  Shape steps;
  Shape counts;
  /// For each dimension of the view, this is the dimension of the base, or `SpecBuilder::kNew`.
  std::vector<int> sources;
  Shape shape;
};

/// Records what a tensor is a view of, for its gradient.
struct ViewOf {
  ShardTensor base;
  View view;
  /// This is the base's count of `replications` when the view was made.
  int replications;
};

// The functions below run inside an `OperatorCall`.

/// Returns a view that shares the storage of `x` and follows its derivative, now and after later
/// writes to either. Where it drops a sharded dimension, the ranks that did not hold its one index
/// get an identity, and those axes become `Partial`.
ShardTensor apply_view(const ShardTensor& x, const View& view);

inline ShardTensor window(const ShardTensor& x, int dim, int64_t start, int64_t count) {
  return apply_view(x, View(x.shape()).narrow(dim, start, count));
}

/// Gives `view` a new node, after a write has given its base one.
void record_view_of_base(const ShardTensor& view);

/// Returns a new tensor under `spec` that is 0 but for the sum of the `parts`, each of which has
/// the shape and the place of its view. This is the adjoint of taking those views.
ShardTensor scatter_views(const ShardSpec& spec, DType dtype, std::span<const View> views,
                          std::span<const ShardTensor> parts);

}  // namespace shardtensor::internal
