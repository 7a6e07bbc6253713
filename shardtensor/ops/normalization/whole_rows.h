#pragma once

// These functions run a layer normalisation by one fused kernel each way. They run inside an
// `OperatorCall`. A weight or a bias may be undefined.

#include "shardtensor/ops/normalization/population.h"

namespace shardtensor::internal {

/// Returns whether the device has those kernels for `x`, and each rank has whole rows of it. The
/// `population` is of the last dimensions.
bool has_fused_rows(const Population& population, const ShardTensor& x);

/// Returns the result, of `dtype`, and then the mean, the variance and the scale.
Tensors normalize_whole_rows(const Population& population, const ShardTensor& x,
                             const ShardTensor& weight, const ShardTensor& bias, double eps,
                             DType dtype);

/// Returns the gradients of the input, the weight and the bias that `context` wants.
Tensors gradients_of_whole_rows(const Population& population, const BackwardContext& context);

}  // namespace shardtensor::internal
