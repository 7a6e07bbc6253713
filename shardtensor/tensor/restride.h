#pragma once

// Kernels and operators use these views. They check nothing, and dimensions must not be negative.

#include <vector>

#include "shardtensor/base/export.h"
#include "shardtensor/base/strided/region.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

SHARDTENSOR_EXPORT Shape with_extent(Shape shape, int dim, int64_t extent);
SHARDTENSOR_EXPORT Shape with_dim(const Shape& shape, int dim, int64_t extent);
SHARDTENSOR_EXPORT Shape without_dim(const Shape& shape, int dim);

/// Returns the strides that broadcast a tensor or region to `target`, by NumPy's rules.
Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target);
Tensor expanded(const Tensor& tensor, const Shape& shape);
Region expanded(Region region, const Shape& shape);

/// Returns the part of a tensor that `box` selects once the tensor is broadcast. Extents of 1 stay
/// 1.
Tensor slice_broadcast(const Tensor& tensor, const Box& box);

Tensor flipped(const Tensor& tensor, int dim);
Tensor unsqueezed(const Tensor& tensor, int dim);

/// Splits `dim` into two dimensions, of which the second has the extent `inner`. That has to divide
/// the old extent.
Tensor unflattened(const Tensor& tensor, int dim, int64_t inner);

/// Views a complex tensor's real and imaginary parts along a new last dimension.
Tensor parts_of(const Tensor& tensor);
/// Views either the real or the imaginary parts of a complex tensor.
Tensor part_of(const Tensor& tensor, bool is_imaginary);

/// Returns the address of the first element, or null if the tensor is empty or undefined.
inline void* address_of(const Tensor& tensor) {
  return tensor.numel() != 0 ? tensor.raw_data() : nullptr;
}

// Each of the next three functions copies only if it has to.

Tensor reshaped(const Tensor& tensor, const Shape& shape);
Tensor contiguous(const Tensor& tensor);
Tensor as_dtype(const Tensor& tensor, DType dtype);

}  // namespace shardtensor::internal
