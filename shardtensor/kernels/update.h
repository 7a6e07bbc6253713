#pragma once

#include "shardtensor/kernels/portable/compact_args.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Takes an optimiser's step in one pass. A complex number counts as two real ones. The moments
/// that the rule uses are compact, and have the values' dtype, or float32 if that is a half.
void apply_update(const Update& update, const Tensor& values, const Tensor& gradient,
                  const Tensor& first_moment, const Tensor& second_moment);

}  // namespace shardtensor::internal
