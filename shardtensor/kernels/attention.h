#pragma once

// Scaled dot-product attention, a block of scores at a time, in float32 or float64.

#include <optional>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Some queries and some keys, as [batch..., count, width] with one batch.
struct AttentionBlock {
  Tensor queries;
  Tensor keys;
  Tensor values;
  /// If defined, it broadcasts to the scores, and is added to them or, if of bools, keeps them.
  /// Nothing passes between a query and a key that false or minus infinity hides, not even NaN.
  Tensor mask;
  double scale;
  /// Query i sees key j only if j <= i + diagonal.
  std::optional<int64_t> diagonal;
};

/// A softmax over the keys met so far. The last extent of `peaks` and `totals` is 1.
struct RunningSoftmax {
  /// With no keys met. `sums` is compact, and gets cleared.
  static RunningSoftmax into(const Tensor& sums);
  /// Divides the `sums`, and leaves in `totals` their reciprocals, or 0 where no key counted.
  void finish() const;

  /// The largest scores, or the lowest finite number.
  Tensor peaks;
  /// Of the exponentials of the scores less their peaks.
  Tensor totals;
  /// Of the values times those exponentials.
  Tensor sums;
};

void attend(const AttentionBlock& attention_block, const RunningSoftmax& softmax);

/// What an encounter adds to. Those that are not wanted are undefined.
struct AttentionBlockGradients {
  Tensor queries;
  Tensor keys;
  Tensor values;
  /// Of float64.
  Tensor mask;
};

/// `softmax` is finished, and `gradient` is that of its `sums`.
void attend_backward(const AttentionBlock& attention_block, const RunningSoftmax& softmax,
                     const Tensor& gradient, const AttentionBlockGradients& into);

}  // namespace shardtensor::internal
