#pragma once

// Short lines are transformed several at a time, one in each lane of a vector. All the arithmetic
// then fills whole vectors, and lines that lie side by side in memory need no transposing.

#include "shardtensor/kernels/portable/libraries.h"
#include "shardtensor/kernels/portable/trig_kind.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal::cpu {

// These two work as `transform` and `trig_transform` do. They return false, with nothing done,
// for lines that are left to FFTW. A line's bits do not depend on the other lines.

bool transform_in_lanes(TransformKind kind, const Tensor& out, const Tensor& in, int dim,
                        double scale);
bool transform_in_lanes(TrigKind kind, const Tensor& out, const Tensor& in, int dim, double scale);

}  // namespace shardtensor::internal::cpu
