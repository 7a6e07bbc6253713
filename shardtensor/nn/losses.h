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

// In the next three losses, `target` is again a number or has the shape of the first argument. Both
// are real, and a target of integers or bools takes that argument's dtype.

struct HuberOptions {
  /// The mask works as in `LossOptions`.
  std::optional<Operand> mask = {};
  LossReduction reduce = LossReduction::kMean;
  /// This is the distance at which the loss turns from quadratic to linear.
  double delta = 1;
};

/// An element's loss is d^2 / 2 up to a distance d of `delta`, and delta (d - delta / 2) beyond.
ShardTensor huber_loss(const ShardTensor& prediction, const Operand& target,
                       const HuberOptions& options = {});

/// An element's loss is -t log(p) - (1 - t) log(1 - p). As in PyTorch, each logarithm stops at
/// -100, and its slope at 1e12. A probability or a target that counts and is not from 0 to 1 throws
/// on every rank, so the ranks outside the mesh make the call too.
ShardTensor binary_cross_entropy(const ShardTensor& probabilities, const Operand& target,
                                 const LossOptions& options = {});

struct BinaryLogitsOptions {
  /// The mask works as in `LossOptions`.
  std::optional<Operand> mask = {};
  LossReduction reduce = LossReduction::kMean;
  /// These weights broadcast to the logits, and multiply the term t log(p). As in PyTorch, they do
  /// not change what a mean divides by.
  std::optional<Operand> pos_weight = {};
};

/// Returns the binary cross-entropy of `sigmoid(logits)`. It is accurate for logits of any size,
/// and needs no limit on the logarithms.
ShardTensor binary_cross_entropy_with_logits(const ShardTensor& logits, const Operand& target,
                                             const BinaryLogitsOptions& options = {});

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
