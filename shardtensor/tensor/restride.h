#pragma once

// Views that kernels and operators need. They check nothing, and dimensions are not negative.

#include <vector>

#include "shardtensor/base/strided/region.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

Shape with_extent(Shape shape, int dim, int64_t extent);
Shape with_dim(const Shape& shape, int dim, int64_t extent);
Shape without_dim(const Shape& shape, int dim);

/// The strides that repeat a tensor or region to `target`, by NumPy's rules.
Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target);
Tensor expanded(const Tensor& tensor, const Shape& shape);
Region expanded(Region region, const Shape& shape);

/// The part of a tensor that `box` selects once it is broadcast. Extents of 1 stay.
Tensor slice_broadcast(const Tensor& tensor, const Box& box);

Tensor flipped(const Tensor& tensor, int dim);
Tensor unsqueezed(const Tensor& tensor, int dim);

/// With `dim`, which `inner` divides, as two dimensions.
Tensor unflattened(const Tensor& tensor, int dim, int64_t inner);

/// A complex tensor's real and imaginary parts, along a new last dimension.
Tensor parts_of(const Tensor& tensor);
/// One of those parts.
Tensor part_of(const Tensor& tensor, bool is_imaginary);

/// Null if it has no elements, or is undefined.
inline void* address_of(const Tensor& tensor) {
  return tensor.numel() != 0 ? tensor.raw_data() : nullptr;
}

// Each of these is a copy only if it has to be.

Tensor reshaped(const Tensor& tensor, const Shape& shape);
Tensor contiguous(const Tensor& tensor);
Tensor as_dtype(const Tensor& tensor, DType dtype);

}  // namespace shardtensor::internal
