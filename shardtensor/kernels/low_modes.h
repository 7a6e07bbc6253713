#pragma once

// These functions do one step of a Fourier transform whose spectrum has only its low modes. Along
// the step's dimension, a half spectrum has its first frequencies. A full one has as many negative
// frequencies as others, with the negative ones last. The dtypes are as in `transform`.

#include "shardtensor/kernels/transform.h"

namespace shardtensor::internal {

/// Transforms whole lines, a few at a time, so the modes that are dropped or zero never leave the
/// cache. The extents of `out` and `in` give the length and the number of modes.
void transform_low_modes(const TransformStep& step, const Tensor& out, const Tensor& in,
                         double scale);

/// Works as `transform_low_modes` does, but the tensor in space has only the cells from `first` on
/// of lines of this `length`. So a forward step gives one term of the modes. It multiplies by a
/// matrix with an entry for each of these cells and each mode.
void transform_parts_of_lines(const TransformStep& step, int64_t length, int64_t first,
                              const Tensor& out, const Tensor& in, double scale);

}  // namespace shardtensor::internal
