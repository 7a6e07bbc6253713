#pragma once

#include <vector>

#include "shardtensor/kernels/portable/libraries.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

struct TransformStep {
  TransformKind kind;
  int dim;
};

/// Throws, naming `operation`, if this build cannot do Fourier transforms on `device`.
void require_transforms(const char* operation, Device device);

/// Sets `out` to `scale` times the Fourier transform of `in`, which may be `out` itself. Only the
/// first step may be from real numbers. Only the last may be to real numbers, and `out` then gives
/// their length.
void transform(const std::vector<TransformStep>& steps, const Tensor& out, const Tensor& in,
               double scale);

}  // namespace shardtensor::internal
