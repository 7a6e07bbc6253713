#pragma once

#include <complex>
#include <cstdint>
#include <span>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// This is one step of a `VectorPass`, on this rank's shards.
struct VectorStep {
  enum class Kind : uint8_t {
    kScale,    ///< `out` becomes `factor * y`.
    kAdd,      ///< `out` becomes `x + factor * y`.
    kDot,      ///< The next total gets the sum of `conj(x) * y`.
    kRealDot,  ///< This is `kDot`, but the imaginary part may be left out.
  };

  Kind kind;
  /// This is null for a product.
  const Tensor* out;
  const Tensor* x;
  const Tensor* y;
  /// The factor is real unless the tensors are complex.
  std::complex<double> factor;
};

/// Runs the steps on tensors of one shape and dtype, and any strides. `totals` has one 0 of the
/// widest dtype for each product. Their bits depend on shapes and strides, and not on threads.
void run_vector_steps(std::span<const VectorStep> steps, const Tensor& totals);

}  // namespace shardtensor::internal
