#pragma once

// These kernels normalise rows one at a time, so that all passes over a row find it in cache. They
// follow the formulas that the operators use on other layouts and devices, and total in float64.
//
// Tensors are compact and on the CPU, and consist of rows of `length` elements. Unless a comment
// says otherwise, each is float32 or a half.

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal::cpu {

/// Returns whether rows of this dtype and length are worth these kernels.
bool suits_row_norms(DType dtype, int64_t length);

/// These tensors are float64, with one element for each row.
struct RowMoments {
  Tensor mean;
  Tensor variance;
  /// This is 1 / sqrt(variance + eps).
  Tensor scale;
};

/// Sets `out` to a layer norm of `values`, and sets the `moments`. `weight` and `bias` are one
/// float32 row each.
void normalize_rows(const Tensor& out, const RowMoments& moments, const Tensor& values,
                    const Tensor& weight, const Tensor& bias, double eps);

/// Sets `of_values`, if it is defined, to the gradient of `normalize_rows`. Returns the gradients
/// of the weight and the bias, as two float64 rows. It does not read the variance.
Tensor normalize_rows_backward(const Tensor& of_values, const RowMoments& moments,
                               const Tensor& values, const Tensor& weight, const Tensor& gradient);

/// Sets `out` to the softmax of each row, or to its logarithm.
void softmax_of_rows(const Tensor& out, const Tensor& values, int64_t length, bool is_log);

/// Sets `of_values` to the gradient of `softmax_of_rows`, given its result `out`.
void softmax_of_rows_backward(const Tensor& of_values, const Tensor& out, const Tensor& gradient,
                              int64_t length, bool is_log);

}  // namespace shardtensor::internal::cpu
