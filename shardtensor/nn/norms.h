#pragma once

// These layers apply the normalisations of <shardtensor/ops/normalization.h>, with parameters that
// are replicated on `mesh`. Weights start at 1, and biases at 0.

#include <optional>

#include "shardtensor/nn/layers.h"

namespace shardtensor::nn {

struct NormLayerOptions {
  /// This says whether the layer has a weight and a bias.
  bool affine = true;
  double eps = 1e-5;
  DType dtype = DType::kFloat32;
};

/// This is the base of the layers that subtract a mean.
class Norm : public Affine {
 protected:
  Norm(const char* name, const DeviceMesh& mesh, const Shape& shape,
       const NormLayerOptions& options);

  double eps() const { return eps_; }

 private:
  double eps_;
};

class LayerNorm : public Norm {
 public:
  LayerNorm(const DeviceMesh& mesh, const Shape& shape, const NormLayerOptions& options = {})
      : Norm("LayerNorm", mesh, shape, options), shape_(shape) {}

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  Shape shape_;
};

struct RmsNormLayerOptions {
  /// This says whether the layer has a weight.
  bool affine = true;
  /// The default is that of `rms_norm`.
  std::optional<double> eps = {};
  DType dtype = DType::kFloat32;
};

/// This layer has no bias.
class RMSNorm : public Affine {
 public:
  RMSNorm(const DeviceMesh& mesh, const Shape& shape, const RmsNormLayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  Shape shape_;
  std::optional<double> eps_;
};

class GroupNorm : public Norm {
 public:
  GroupNorm(const DeviceMesh& mesh, int64_t groups, int64_t channels,
            const NormLayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  int64_t groups_;
};

/// Unlike PyTorch's, this layer is affine by default.
class InstanceNorm : public Norm {
 public:
  InstanceNorm(const DeviceMesh& mesh, int64_t channels, const NormLayerOptions& options = {})
      : Norm("InstanceNorm", mesh, {channels}, options) {}

 protected:
  ShardTensor forward(const ShardTensor& x) override;
};

struct BatchNormLayerOptions {
  bool affine = true;
  double eps = 1e-5;
  DType dtype = DType::kFloat32;
  double momentum = 0.1;
};

/// In training mode this layer uses the statistics of the whole batch, over all replicas, and
/// updates the buffers "running_mean", "running_var" and "num_batches_tracked". Otherwise it uses
/// the running statistics.
class BatchNorm : public Norm {
 public:
  BatchNorm(const DeviceMesh& mesh, int64_t channels, const BatchNormLayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  double momentum_;
  ShardTensor running_mean_;
  ShardTensor running_var_;
  ShardTensor batches_;
};

}  // namespace shardtensor::nn
