#pragma once

// These functions are composed of other operators, and run inside an `OperatorCall`.

#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/transform.h"

namespace shardtensor::internal {

/// Does an unscaled step that no kernel can do: one along a sharded dimension whose axes no other
/// dimension can take over, or a sine or cosine transform on a GPU. It is for
/// `Primitive::evaluate`. A step to real numbers gives `real_length` of them.
ShardTensor composed_step(const ShardTensor& x, const TransformStep& step, int64_t real_length);

/// Multiplies by `factor` those frequencies of a half spectrum that also stand for their negatives.
ShardTensor scale_conjugate_pairs(const ShardTensor& x, int dim, int64_t real_length,
                                  double factor);

/// Multiplies by `factor`, along each of `dims`, the samples that `kind` counts half. Returns `x`
/// itself if there are none.
ShardTensor scale_wall_samples(const ShardTensor& x, TrigKind kind, const std::vector<int>& dims,
                               double factor);

}  // namespace shardtensor::internal
