#pragma once

// Each of these operators subtracts a mean from `x`, divides by the root of the variance plus
// `eps`, multiplies by `weight` and adds `bias`, as in PyTorch. The statistics are over all ranks,
// whatever is sharded, and only they travel. The result has the cuts of `x`. Collective.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// An undefined `ShardTensor` counts as no weight or no bias.
struct NormalizeOptions {
  std::optional<Operand> weight = {};
  std::optional<Operand> bias = {};
  double eps = 1e-5;
};

/// Normalises over the last dimensions, whose extents are `shape`. The weight and the bias have
/// that shape too.
ShardTensor layer_norm(const ShardTensor& x, const Shape& shape,
                       const NormalizeOptions& options = {});

struct RmsNormOptions {
  std::optional<Operand> weight = {};
  /// As in PyTorch, the default is the machine epsilon of float64 for that dtype, and of float32
  /// for the narrower ones.
  std::optional<double> eps = {};
};

/// Unlike the others, this subtracts no mean and adds no bias. It divides by the root of the mean
/// square plus `eps`, over the last dimensions, whose extents are `shape` as the weight's are.
ShardTensor rms_norm(const Operand& x, const Shape& shape, const RmsNormOptions& options = {});

// For the operators below, `x` is [batch, channels, any others...], and the weight and the bias are
// [channels].

/// Normalises over each of `groups` runs of channels of each sample.
ShardTensor group_norm(const ShardTensor& x, int64_t groups, const NormalizeOptions& options = {});
/// Normalises over each channel of each sample.
ShardTensor instance_norm(const ShardTensor& x, const NormalizeOptions& options = {});

struct BatchNormOptions {
  std::optional<Operand> weight = {};
  std::optional<Operand> bias = {};
  double eps = 1e-5;
  /// Either both are [channels], or both are undefined. In that case the batch's own statistics are
  /// used.
  ShardTensor running_mean = {};
  ShardTensor running_var = {};
  /// This says whether to use the batch's statistics, and move the running ones towards them in
  /// place by `momentum`, instead of using those. A checkpoint moves them only once.
  bool training = false;
  double momentum = 0.1;
};

/// Normalises over each channel of all samples.
ShardTensor batch_norm(const ShardTensor& x, const BatchNormOptions& options = {});

}  // namespace shardtensor
