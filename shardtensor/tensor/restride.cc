#include "shardtensor/tensor/restride.h"

#include <algorithm>
#include <optional>

namespace shardtensor::internal {
namespace {

Tensor with_strides(const Tensor& tensor, const Shape& shape, const Shape& strides) {
  return tensor.restrided(tensor.dtype(), shape, strides, tensor.storage_offset());
}

// Finds strides that view the tensor as `shape`, if there are any. Each new dimension has to lie
// within a run of old ones whose elements are evenly spaced.
std::optional<Shape> strides_as(const Tensor& tensor, const Shape& shape) {
  Shape strides = compact_strides(shape);
  if (tensor.numel() == 0) return strides;
  int old = tensor.ndim();
  int64_t left = 1;
  int64_t stride = 0;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    while (left % shape[dim] != 0) {
      if (tensor.shape()[--old] == 1) continue;
      if (left == 1) stride = tensor.strides()[old];
      if (tensor.strides()[old] != left * stride) return std::nullopt;
      left *= tensor.shape()[old];
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
  }
  return strides;
}

}  // namespace

Shape with_extent(Shape shape, int dim, int64_t extent) {
  shape[dim] = extent;
  return shape;
}

Shape with_dim(const Shape& shape, int dim, int64_t extent) {
  Shape longer = shape;
  longer.push_back(extent);
  std::rotate(longer.begin() + dim, longer.end() - 1, longer.end());
  return longer;
}

Shape without_dim(const Shape& shape, int dim) {
  Shape shorter;
  for (int kept = 0; kept < shape.size(); ++kept) {
    if (kept != dim) shorter.push_back(shape[kept]);
  }
  return shorter;
}

Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target) {
  Shape result = target;
  for (int dim = 0, own = shape.size() - target.size(); dim < target.size(); ++dim, ++own) {
    result[dim] = own >= 0 && shape[own] != 1 ? strides[own] : 0;
  }
  return result;
}

Tensor expanded(const Tensor& tensor, const Shape& shape) {
  return with_strides(tensor, shape, broadcast_strides(tensor.shape(), tensor.strides(), shape));
}

Region expanded(Region region, const Shape& shape) {
  region.strides = broadcast_strides(region.shape, region.strides, shape);
  region.shape = shape;
  return region;
}

Tensor slice_broadcast(const Tensor& tensor, const Box& box) {
  Box own = whole(tensor.shape());
  const int missing = box.shape.size() - tensor.ndim();
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    if (own.shape[dim] == 1) continue;
    own.offset[dim] = box.offset[missing + dim];
    own.shape[dim] = box.shape[missing + dim];
  }
  return tensor.slice(own);
}

Tensor flipped(const Tensor& tensor, int dim) {
  if (tensor.numel() == 0) return tensor;
  const int64_t stride = tensor.strides()[dim];
  return tensor.restrided(tensor.dtype(), tensor.shape(),
                          with_extent(tensor.strides(), dim, -stride),
                          tensor.storage_offset() + (tensor.shape()[dim] - 1) * stride);
}

Tensor unsqueezed(const Tensor& tensor, int dim) {
  const int64_t stride = dim < tensor.ndim() ? tensor.shape()[dim] * tensor.strides()[dim] : 1;
  return with_strides(tensor, with_dim(tensor.shape(), dim, 1),
                      with_dim(tensor.strides(), dim, stride));
}

Tensor unflattened(const Tensor& tensor, int dim, int64_t inner) {
  return with_strides(
      tensor, with_dim(with_extent(tensor.shape(), dim, inner), dim, tensor.shape()[dim] / inner),
      with_dim(tensor.strides(), dim, inner * tensor.strides()[dim]));
}

Tensor part_of(const Tensor& tensor, bool is_imaginary) {
  Shape strides = tensor.strides();
  for (int64_t& stride : strides) stride *= 2;
  return tensor.restrided(
      real_dtype(tensor.dtype()), tensor.shape(), strides,
      2 * tensor.storage_offset() + (is_imaginary && tensor.numel() != 0 ? 1 : 0));
}

Tensor parts_of(const Tensor& tensor) {
  const Tensor real = part_of(tensor, false);
  return with_strides(real, with_dim(real.shape(), real.ndim(), 2),
                      with_dim(real.strides(), real.ndim(), 1));
}

Tensor reshaped(const Tensor& tensor, const Shape& shape) {
  if (const std::optional<Shape> strides = strides_as(tensor, shape))
    return with_strides(tensor, shape, *strides);
  return with_strides(tensor.clone(), shape, compact_strides(shape));
}

Tensor contiguous(const Tensor& tensor) { return tensor.is_contiguous() ? tensor : tensor.clone(); }

Tensor as_dtype(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype ? tensor : tensor.astype(dtype);
}

}  // namespace shardtensor::internal
