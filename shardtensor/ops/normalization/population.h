#pragma once

// This file declares the statistics of a normalisation. They run inside an `OperatorCall`.

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/ops/reduce/reduction.h"

namespace shardtensor::internal {

/// The moments are float64, and broadcast to the input.
struct Moments {
  ShardTensor mean;
  ShardTensor variance;
  /// This is 1 / sqrt(variance + eps), which may fit where the variance does not.
  ShardTensor scale = {};
};

/// Returns the `moments` with their scale filled in.
Moments with_scale(Moments moments, double eps);

/// Describes the elements that are normalised together: the reduced dimensions of `group` channels.
struct Population {
  /// Returns the mean of each population, from this rank's totals.
  ShardTensor average(const Tensor& own) const;

  /// Returns the mean of each population, from operators alone.
  ShardTensor mean_of(const ShardTensor& x) const;

  /// Replaces the mean of each channel with that of its group.
  ShardTensor over_groups(const ShardTensor& means) const;

  /// Returns the moments of each population of `x`, rescaling `x` if the variance overflows.
  Moments moments_of(const ShardTensor& x, double eps) const;

  /// Returns the mean and the variance. This takes two passes, since a sum of squares about 0 would
  /// cancel.
  Moments plain_moments_of(const ShardTensor& x) const;

  Reduction reduction;
  DType working;
  int64_t group = 1;
};

}  // namespace shardtensor::internal
