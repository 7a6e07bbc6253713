#pragma once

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

/// Shares the storage of `x`, but not its gradient. Where it drops a sharded dimension, the ranks
/// that did not hold its one index get an identity, and those axes become `Partial`.
ShardTensor apply_view(const ShardTensor& x, const View& view);

inline ShardTensor window(const ShardTensor& x, int dim, int64_t start, int64_t count) {
  return apply_view(x, View(x.shape()).narrow(dim, start, count));
}

/// Like `apply_view`, with the gradient of `x`, now and after later writes to either.
ShardTensor view_with_gradient(const ShardTensor& x, const View& view);

/// The gradient of a base under `spec`, from that of its view.
ShardTensor gradient_of_base(const ShardSpec& spec, const View& view, const ShardTensor& gradient);

}  // namespace shardtensor::internal
