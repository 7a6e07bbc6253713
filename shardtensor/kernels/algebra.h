#pragma once

// Dense linear algebra on the last two dimensions of local tensors.

#include "shardtensor/kernels/portable/libraries.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// [batch, m, k] times [batch, k, n], both of one dtype that is not a half, as a new tensor.
Tensor matrix_product(const Tensor& a, const Tensor& b);

/// Likewise into the contiguous rows of `out`, for any one batch, in a dtype of BLAS's and within
/// its sizes.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, Scaling scaling = {});

// The rest take float32, float64 or complex tensors. The batch of `a` broadcasts to that of `b`.

struct Solution {
  Tensor values;
  /// Whether every matrix could be factorised. On a GPU, finding that out waits for it.
  bool is_valid;
};

/// The lower triangle has the factor, and the rest is as in `a`.
Solution cholesky_factor(const Tensor& a);
Solution solve_general(const Tensor& a, const Tensor& b);
Tensor solve_by_substitution(const Tensor& a, const Tensor& b, bool is_upper,
                             bool has_unit_diagonal);

}  // namespace shardtensor::internal
