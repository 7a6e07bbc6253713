#include "shardtensor/ops/attention/composed.h"

#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/normalization.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::internal {

namespace {

ShardTensor transposed_matrices(const ShardTensor& x) { return transpose(x, -1, -2); }

ShardTensor finite_or_zero(const ShardTensor& x) { return where(isfinite(x), x, 0); }

}  // namespace

ComposedAttention::ComposedAttention(const ShardTensor& query, const ShardTensor& key,
                                     const ShardTensor& value, const ShardTensor& mask,
                                     double scale, std::optional<int64_t> diagonal)
    : scale_(scale), query_(query), key_(key), value_(value) {
  const bool is_added = mask.defined() && mask.dtype() != DType::kBool;
  const bool hides = mask.defined() || diagonal.has_value();
  if (hides) {
    query_ = finite_or_zero(query);
    key_ = finite_or_zero(key);
    value_ = finite_or_zero(value);
  }
  ShardTensor scores = matmul(query_, transposed_matrices(key_)) * scale;
  if (!hides) {
    weights_ = softmax(scores, -1);
    return;
  }
  is_seen_ = full(resolved_spec(scores), true);
  if (diagonal) is_seen_ = tril(is_seen_, *diagonal);
  if (mask.defined()) is_seen_ = is_seen_ & (is_added ? mask != -HUGE_VAL : mask);

  // A product would spread a NaN to pairs that are hidden from each other. So operands enter the
  // products without their NaNs, and the queries that really see one get NaN weights instead.
  const ShardTensor is_bad_key = ~(all(isfinite(key), -1) & all(isfinite(value), -1));
  const ShardTensor is_bad_query = ~all(isfinite(query), -1, {.keepdims = true});
  const ShardTensor sees_non_finite =
      any(is_seen_ & (unsqueeze(is_bad_key, -2) | is_bad_query), -1, {.keepdims = true});
  if (is_added) scores = scores + converted_to(where_seen(mask), scores.dtype());
  // A query that sees no key gets equal scores here, and weights of 0 below.
  const ShardTensor sees_any = any(is_seen_, -1, {.keepdims = true});
  const ShardTensor weights = softmax(where(is_seen_ | ~sees_any, scores, -HUGE_VAL), -1);
  weights_ = where_seen(where(sees_non_finite, NAN, weights));
}

Tensors ComposedAttention::vjp(const ShardTensor& gradient, std::span<const bool> wanted) const {
  Tensors gradients(4);
  if (wanted[2]) gradients[2] = matmul(transposed_matrices(weights_), gradient);
  if (!wanted[0] && !wanted[1] && !wanted[3]) return gradients;
  const ShardTensor of_scores = through_softmax(matmul(gradient, transposed_matrices(value_)));
  if (wanted[0]) gradients[0] = matmul(of_scores, key_) * scale_;
  if (wanted[1]) gradients[1] = matmul(transposed_matrices(of_scores), query_) * scale_;
  if (wanted[3]) gradients[3] = of_scores;
  return gradients;
}

ShardTensor ComposedAttention::jvp(Inputs tangents) const {
  const auto add_to = [](ShardTensor& total, const ShardTensor& term) {
    total = total.defined() ? total + term : term;
  };
  ShardTensor of_scores;
  if (tangents[0].defined())
    add_to(of_scores, matmul(tangents[0], transposed_matrices(key_)) * scale_);
  if (tangents[1].defined())
    add_to(of_scores, matmul(query_, transposed_matrices(tangents[1])) * scale_);
  if (tangents[3].defined()) add_to(of_scores, converted_to(tangents[3], weights_.dtype()));
  ShardTensor tangent;
  if (of_scores.defined()) add_to(tangent, matmul(through_softmax(of_scores), value_));
  if (tangents[2].defined()) add_to(tangent, matmul(weights_, tangents[2]));
  return tangent;
}

ShardTensor ComposedAttention::where_seen(const ShardTensor& scores) const {
  return is_seen_.defined() ? where(is_seen_, scores, 0) : scores;
}

// The Jacobian of a softmax is symmetric, so this serves both derivatives.
ShardTensor ComposedAttention::through_softmax(const ShardTensor& of_scores) const {
  const ShardTensor weighted = weights_ * where_seen(of_scores);
  return where_seen(weighted - weights_ * sum(weighted, -1, {.keepdims = true}));
}

}  // namespace shardtensor::internal
