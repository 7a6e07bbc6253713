#pragma once

#include <optional>

#include "shardtensor/core/primitive.h"

namespace shardtensor::internal {

/// This class computes attention from operators alone, which gives its second and forward
/// derivatives. Unlike the fused kernels, it holds all the scores of a rank's queries at once.
class ComposedAttention {
 public:
  /// The operands are [..., count, width], and broadcast to each other. An undefined `mask` hides
  /// nothing. If `diagonal` is set, query i sees only the keys up to i + `diagonal`.
  ComposedAttention(const ShardTensor& query, const ShardTensor& key, const ShardTensor& value,
                    const ShardTensor& mask, double scale, std::optional<int64_t> diagonal);

  /// Returns the gradients of the query, the key, the value and the mask, where `wanted` says so.
  Tensors vjp(const ShardTensor& gradient, std::span<const bool> wanted) const;
  /// Returns the tangent of the result, from the tangents of the query, the key, the value and the
  /// mask.
  ShardTensor jvp(Inputs tangents) const;

 private:
  ShardTensor where_seen(const ShardTensor& scores) const;
  ShardTensor through_softmax(const ShardTensor& of_scores) const;

  double scale_;
  /// This says whether each query sees each key. It is undefined if all do.
  ShardTensor is_seen_;
  ShardTensor query_;
  ShardTensor key_;
  ShardTensor value_;
  /// This is the softmax of the scores.
  ShardTensor weights_;
};

}  // namespace shardtensor::internal
