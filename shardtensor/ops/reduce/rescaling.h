#pragma once

// Totals of doubles, or of their squares, can leave the range of a double although the result that
// is made from them fits. That is rare, so an operator first sums the terms as they are, and only
// after such a total sums them again, times a power of two.

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A sum of squares below this may have lost terms to underflow.
inline constexpr double kLeastSafeTotal = 0x1p-900;

/// Terms whose total overflowed are multiplied by this factor, and those whose total underflowed
/// are divided by it.
inline constexpr double kOverflowFactor = 0x1p-600;

/// Returns whether totals of this dtype's values, or of their squares, can leave the range of a
/// double.
inline bool has_range_of_double(DType dtype) { return real_dtype(dtype) == DType::kFloat64; }

/// Returns whether all of the float64 or complex128 `totals` are finite and, if `least` is given,
/// no less than that. It may also be false if their sum overflows. It waits for a GPU.
bool are_in_range(const Tensor& totals, double least = 0);

/// Returns the factor for the terms of each total, which is 1 for those that are in range.
Tensor rescaling_factors(const Tensor& totals, double least = 0);

/// Returns `values` times the real `factors`, which broadcast to them, in a widest dtype.
Tensor rescaled(const Tensor& values, const Tensor& factors);

/// This is the inverse of `rescaled`.
Tensor unscaled(const Tensor& values, const Tensor& factors);

}  // namespace shardtensor::internal
