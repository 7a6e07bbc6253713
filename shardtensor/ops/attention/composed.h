#pragma once

#include <optional>

#include "shardtensor/core/primitive.h"

namespace shardtensor::internal {

/// Attention from operators alone, which gives its second and forward derivatives. Unlike the fused
/// kernels, it holds all the scores of a rank's queries at once.
class ComposedAttention {
 public:
  /// The operands are [..., count, width], and broadcast to each other. An undefined `mask` hides
  /// nothing.
  ComposedAttention(const ShardTensor& query, const ShardTensor& key, const ShardTensor& value,
                    const ShardTensor& mask, double scale, bool is_causal);

  /// The gradients of the query, the key, the value and the mask, where `wanted` says so.
  Tensors vjp(const ShardTensor& gradient, std::span<const bool> wanted) const;
  /// The tangent of the result, from those of the same four.
  ShardTensor jvp(Inputs tangents) const;

 private:
  ShardTensor where_seen(const ShardTensor& scores) const;
  ShardTensor through_softmax(const ShardTensor& of_scores) const;

  double scale_;
  /// Whether each query sees each key. It is undefined if all do.
  ShardTensor is_seen_;
  ShardTensor query_;
  ShardTensor key_;
  ShardTensor value_;
  /// The softmax of the scores.
  ShardTensor weights_;
};

}  // namespace shardtensor::internal
