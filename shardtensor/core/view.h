#pragma once

#include <span>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Any sequence of slices, permutations, squeezes and unsqueezes, as one value.
struct View {
  /// The whole of a tensor, as it is.
  explicit View(const Shape& base);

  View& narrow(int dim, int64_t start, int64_t count, int64_t step = 1);
  /// As `SpecBuilder::rearrange`. Dimensions that are left out have one index.
  View& rearrange(const std::vector<int>& old_dims);

  /// The view that `outer` is of this one.
  View then(const View& outer) const;
  /// The view of the same elements that keeps the dimensions of the base.
  View window() const;

  uint64_t hash() const;

  /// By dimension of the base.
  Shape starts;
  Shape steps;
  Shape counts;
  /// By dimension of the view: that of the base, or `SpecBuilder::kNew`.
  std::vector<int> sources;
  Shape shape;
};

/// What a tensor is a view of, for its gradient.
struct ViewOf {
  ShardTensor base;
  View view;
  /// Those of the base when the view was made.
  int replications;
};

// The rest run inside an `OperatorCall`.

/// Shares the storage of `x` and follows its derivative, now and after later writes to either.
/// Where it drops a sharded dimension, the ranks that did not hold its one index get an identity,
/// and those axes become `Partial`.
ShardTensor apply_view(const ShardTensor& x, const View& view);

inline ShardTensor window(const ShardTensor& x, int dim, int64_t start, int64_t count) {
  return apply_view(x, View(x.shape()).narrow(dim, start, count));
}

/// Gives `view` a new node, after a write has given its base one.
void record_view_of_base(const ShardTensor& view);

/// A new tensor under `spec` that is 0 but for the sum of the `parts`, each of which has the shape
/// and the place of its view. This is the adjoint of taking those views.
ShardTensor scatter_views(const ShardSpec& spec, DType dtype, std::span<const View> views,
                          std::span<const ShardTensor> parts);

}  // namespace shardtensor::internal
