#pragma once

#include <functional>

#include "examples/series/imputation.h"
#include "shardtensor/nn/multivariate_normal.h"

namespace examples {

struct GpVaeOptions {
  int64_t window;
  int64_t latents;
  /// The kernel gives the prior's covariance between two steps of one latent series.
  std::function<double(int64_t latent, double distance)> kernel;
  /// The loss multiplies its KL term by this weight.
  double beta;
  int64_t draws;
  /// With more than one sample, the loss is the importance-weighted one.
  int64_t importance_samples;
};

/// GP-VAE (Fortuin et al., AISTATS 2020) is a variational autoencoder whose latent series have a
/// Gaussian process as their prior. In training mode it returns each window's loss.
class GpVae : public Imputer {
 public:
  GpVae(const TrainingContext& context, GpVaeOptions options);

  shardtensor::ShardTensor loss(const shardtensor::ShardTensor& output,
                                const MaskedBatch& batch) const override;

 protected:
  shardtensor::nn::Value call(const shardtensor::nn::Arguments& arguments) override;

 private:
  GpVaeOptions options_;
  Module* encoder_;
  Module* mean_head_;
  Module* precision_head_;
  Module* decoder_;
  const shardtensor::nn::MultivariateNormal* prior_;
};

}  // namespace examples
