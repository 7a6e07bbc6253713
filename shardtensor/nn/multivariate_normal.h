#pragma once

#include "shardtensor/nn/module.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor::nn {

/// This module is a batch of normal distributions over vectors. All that it holds is in the buffers
/// "mean", "scale_tril" and "whitening", so it is replicated and saved with the module that owns
/// it. The second is the covariance's lower Cholesky factor, and the third is the inverse of that.
///
/// Its methods are collective. Dimensions before a vector or matrix broadcast with its batch.
class MultivariateNormal : public Module {
 public:
  /// Takes a mean of [batch..., n] and a covariance of [batch..., n, n]. Throws on every member
  /// unless the covariance is positive definite.
  MultivariateNormal(const ShardTensor& mean, const ShardTensor& covariance);

  const ShardTensor& mean() const { return mean_; }
  const ShardTensor& scale_tril() const { return scale_tril_; }

  /// Draws from the world's generator. `spec` is for [draws..., batch..., n].
  ShardTensor sample(const ShardSpec& spec) const;
  ShardTensor log_prob(const ShardTensor& x) const;
  /// Returns KL(q || this), for the normal q whose covariance is `scale` times its transpose.
  /// `scale` is triangular.
  ShardTensor kl_divergence_of(const ShardTensor& mean, const ShardTensor& scale) const;

 private:
  ShardTensor squared_distance(const char* name, const ShardTensor& x) const;

  ShardTensor mean_;
  ShardTensor scale_tril_;
  ShardTensor whitening_;
};

}  // namespace shardtensor::nn
