#pragma once

// This file declares the distributed transform behind fft.h. It runs inside an `OperatorCall`.

#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/transform.h"

namespace shardtensor::internal {

/// Works like the kernel `transform`, along any dimensions. A last step to real numbers gives
/// `real_length` of them. It is for use in `Primitive::evaluate`.
ShardTensor transformed(ShardTensor x, std::vector<TransformStep> steps, int64_t real_length,
                        double scale);

/// Returns `x` truncated or padded with zeros along `dim`, which then has the default cuts.
ShardTensor resized(const ShardTensor& x, int dim, int64_t extent);

/// Multiplies by `factor` those frequencies of a half spectrum that also stand for their negatives.
ShardTensor scale_conjugate_pairs(const ShardTensor& x, int dim, int64_t real_length,
                                  double factor);

}  // namespace shardtensor::internal
