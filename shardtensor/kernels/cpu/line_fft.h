#pragma once

// These functions transform the lines that lane_fft.h does not take. They work as `transform` does,
// or as `trig_transform` does if `trig` is set.

#include <optional>

#include "shardtensor/kernels/portable/libraries.h"
#include "shardtensor/kernels/portable/trig_kind.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal::cpu {

/// Returns whether this build has FFTW, and this process can load its own copy.
bool can_use_fftw();

/// Returns false, with nothing done, if this build or this process cannot use FFTW.
bool transform_by_fftw(TransformKind kind, std::optional<TrigKind> trig, const Tensor& out,
                       const Tensor& in, int dim, double scale);

/// Takes lines of any length, in O(n log n) steps, but is several times slower than FFTW.
void transform_plainly(TransformKind kind, std::optional<TrigKind> trig, const Tensor& out,
                       const Tensor& in, int dim, double scale);

}  // namespace shardtensor::internal::cpu
