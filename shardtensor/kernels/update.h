#pragma once

#include "shardtensor/kernels/portable/compact_args.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Takes an optimiser's step in one pass. A complex number counts as two real ones. The moments
/// that the rule uses are compact, and have the values' dtype, or float32 if that is a half.
///
/// Halves may have a compact float32 `master`, which takes the step and is rounded into `values`.
/// Wherever it does not round to the old value, it starts again from that value.
void apply_update(const Update& update, const Tensor& values, const Tensor& gradient,
                  const Tensor& first_moment, const Tensor& second_moment, const Tensor& master);

/// Sets `master` to `values` wherever it does not round to them.
void refresh_master(const Tensor& master, const Tensor& values);

}  // namespace shardtensor::internal
