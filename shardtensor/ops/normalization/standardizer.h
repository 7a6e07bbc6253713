#pragma once

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Standardises values in a dtype that is narrower than the mean's. It first subtracts the rounded
/// mean, which is exact where it matters, and subtracts the remainder after scaling.
class Standardizer {
 public:
  Standardizer(const ShardTensor& x, const ShardTensor& mean, const ShardTensor& scale,
               DType dtype);

  const Tensor& scale() const { return scale_; }

  /// Returns the standardised values within `slab` of this rank's shard.
  Tensor of(const Box& slab) const;

  /// Adds the standardised values times `weights` to totals that are 0 so far.
  void sum_into(const Tensor& totals, const Tensor& weights) const;

  /// Sets `out` to the standardised values times `slope`, plus `offset`, plus `extra` times
  /// `factor`. Those three broadcast to the moments.
  void map(const Tensor& out, const Tensor& slope, const Tensor& offset, const Tensor& extra = {},
           const Tensor& factor = {}) const;

 private:
  Tensor part_;
  Tensor mean_;
  Tensor scale_;
  Tensor coefficients_;
};

}  // namespace shardtensor::internal
