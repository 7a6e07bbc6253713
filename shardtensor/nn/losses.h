#pragma once

// These are collective. A mean divides by a count over all ranks, so it is the same however the
// batch is cut, and is 0 if nothing counts. Targets, masks and weights from another mesh are
// brought to that of the first argument. A weight that is negative or NaN throws on every rank, so
// with weights, the ranks outside the mesh make the call too.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor::nn {

enum class LossReduction : uint8_t {
  kMean,
  kSum,
  kNone,  ///< A loss for each element, or for each label.
};

struct LossOptions {
  /// Bools, or weights, which broadcast to the prediction. An element where
  /// it is 0 counts for nothing, even if it is NaN.
  std::optional<Operand> mask = {};
  LossReduction reduce = LossReduction::kMean;
};

// `target` is a number or has the shape of `prediction`. Either may be complex.

/// Of |prediction - target| squared.
ShardTensor mse_loss(const ShardTensor& prediction, const Operand& target,
                     const LossOptions& options = {});
/// Of |prediction - target|.
ShardTensor mae_loss(const ShardTensor& prediction, const Operand& target,
                     const LossOptions& options = {});

struct CrossEntropyOptions {
  /// Likewise, over the labels.
  std::optional<Operand> mask = {};
  LossReduction reduce = LossReduction::kMean;
  /// One for each class.
  std::optional<Operand> weight = {};
  /// A label that counts for nothing.
  int64_t ignore_index = -100;
  double label_smoothing = 0;
};

/// As in PyTorch, `logits` is [batch, classes, others...], and `target` has either integer labels
/// of [batch, others...] or probabilities like `logits`. A label that is no class throws on all
/// members.
ShardTensor cross_entropy(const ShardTensor& logits, const Operand& target,
                          const CrossEntropyOptions& options = {});

}  // namespace shardtensor::nn
