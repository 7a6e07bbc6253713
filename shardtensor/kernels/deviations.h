#pragma once

// Kernels on the deviations of real values from a centre, which broadcasts to them. On the CPU,
// each is one pass where a centre serves a dense run of values.

#include "shardtensor/kernels/portable/coefficient.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Adds to `totals`, as `reduce_into` does, each deviation times its weight, or without `weights`
/// times itself. `totals` and `centre` are float64, in which it computes. An undefined centre is 0.
void sum_deviations(const Tensor& totals, const Tensor& values, const Tensor& centre,
                    const Tensor& weights = {});

/// Whether any of the float64 or complex128 `values` has a part that is not 0, and less than
/// `bound` in magnitude. It says yes without looking unless they are contiguous and on the CPU.
bool may_have_values_below(const Tensor& values, double bound);

/// Sets `out` to ((values - centre) scale - rest) slope + offset, plus any `extra` times its
/// factor, computed in the dtype of `coefficients`. Each row of that broadcasts to the values.
void map_deviations(const Tensor& out, const Tensor& values, const Tensor& coefficients,
                    const Tensor& extra = {});

}  // namespace shardtensor::internal
