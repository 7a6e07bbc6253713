#pragma once

#include <optional>

#include "shardtensor/nn/layers.h"

namespace shardtensor::nn {

struct EmbeddingLayerOptions {
  /// This row starts as zeros, and gets no gradient. It counts from the end if negative.
  std::optional<int64_t> padding_index = {};
  /// The dtype is floating-point or complex.
  DType dtype = DType::kFloat32;
};

/// Maps integers of any shape to rows of its "weight", which is [count, width] and is drawn from
/// the standard normal distribution. See `embedding` for what it does with a weight that is
/// sharded.
class Embedding : public Affine {
 public:
  Embedding(const DeviceMesh& mesh, int64_t count, int64_t width,
            const EmbeddingLayerOptions& options = {});

 protected:
  ShardTensor forward(const ShardTensor& x) override;

 private:
  std::optional<int64_t> padding_index_;
};

}  // namespace shardtensor::nn
