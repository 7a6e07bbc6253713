#pragma once

// These losses are collective. A mean divides by a count over all ranks, so it is the same however
// the batch is cut, and is 0 if nothing counts. Targets, masks and weights from another mesh are
// brought to that of the first argument. A weight that is negative or NaN throws on every rank, so
// with weights, the ranks outside the mesh make the call too.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor::nn {

enum class LossReduction : uint8_t {
  kMean,
  kSum,
  kNone,  ///< The result has a loss for each element, or for each label.
};

struct LossOptions {
  /// The mask holds bools or weights, and broadcasts to the prediction. An element where the mask
  /// is 0 counts for nothing, even if it is NaN.
  std::optional<Operand> mask = {};
  LossReduction reduce = LossReduction::kMean;
};

// `target` is a number or has the shape of `prediction`. Either may be complex.

/// Returns the mean of |prediction - target| squared, or another reduction of it.
ShardTensor mse_loss(const ShardTensor& prediction, const Operand& target,
                     const LossOptions& options = {});
/// Returns the mean of |prediction - target|, or another reduction of it.
ShardTensor mae_loss(const ShardTensor& prediction, const Operand& target,
                     const LossOptions& options = {});

struct CrossEntropyOptions {
  /// The mask works as in `LossOptions`, but broadcasts to the labels.
  std::optional<Operand> mask = {};
  LossReduction reduce = LossReduction::kMean;
  /// There is one weight for each class.
  std::optional<Operand> weight = {};
  /// Labels of this value are ignored.
  int64_t ignore_index = -100;
  double label_smoothing = 0;
};

/// As in PyTorch, `logits` is [batch, classes, others...], and `target` has either integer labels
/// of [batch, others...] or probabilities like `logits`. A label that is out of range throws on all
/// members.
ShardTensor cross_entropy(const ShardTensor& logits, const Operand& target,
                          const CrossEntropyOptions& options = {});

}  // namespace shardtensor::nn
