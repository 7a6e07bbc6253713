#include <absl/strings/str_join.h>

#include <algorithm>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor {

using internal::fail_argument;
using internal::normalize_dim;

Tensor Tensor::slice(int dim, int64_t start, int64_t stop, int64_t step) const {
  require_defined("slice");
  dim = normalize_dim("slice", dim, ndim());
  if (step < 1) fail_argument("slice: the step is %d; use 1 or more", step);
  const int64_t extent = shape_[dim];
  const auto clamped = [&](int64_t bound) {
    return std::clamp<int64_t>(bound < 0 ? bound + extent : bound, 0, extent);
  };
  Tensor view = *this;
  view.shape_[dim] = internal::ceil_div(std::max<int64_t>(clamped(stop) - clamped(start), 0), step);
  if (view.numel() != 0) view.offset_ += clamped(start) * strides_[dim];
  if (view.shape_[dim] > 1) view.strides_[dim] *= step;
  return view;
}

Tensor Tensor::slice(const Box& box) const {
  require_defined("slice");
  bool fits = box.offset.size() == ndim() && box.shape.size() == ndim();
  for (int dim = 0; fits && dim < ndim(); ++dim) {
    fits = box.offset[dim] >= 0 && box.shape[dim] >= 0 &&
           box.shape[dim] <= shape_[dim] - box.offset[dim];
  }
  if (!fits) {
    fail_argument("slice: a box of shape %s at %s is not within shape %s; pass one that is",
                  to_string(box.shape), to_string(box.offset), to_string(shape_));
  }
  return {storage_, dtype_, box.shape, strides_,
          box.empty() ? offset_ : offset_ + internal::dot(box.offset, strides_)};
}

Tensor Tensor::select(int dim, int64_t index) const {
  require_defined("select");
  dim = normalize_dim("select", dim, ndim());
  const int64_t extent = shape_[dim];
  if (index < -extent || index >= extent) {
    fail_argument("select: index %d is out of range for dimension %d of shape %s; use one below %d",
                  index, dim, to_string(shape_), extent);
  }
  Tensor view(storage_, dtype_, {}, {}, offset_);
  if (numel() != 0) view.offset_ += (index < 0 ? index + extent : index) * strides_[dim];
  for (int kept = 0; kept < ndim(); ++kept) {
    if (kept == dim) continue;
    view.shape_.push_back(shape_[kept]);
    view.strides_.push_back(strides_[kept]);
  }
  return view;
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  require_defined("transpose");
  dim0 = normalize_dim("transpose", dim0, ndim());
  dim1 = normalize_dim("transpose", dim1, ndim());
  Tensor view = *this;
  std::swap(view.shape_[dim0], view.shape_[dim1]);
  std::swap(view.strides_[dim0], view.strides_[dim1]);
  return view;
}

Tensor Tensor::permute(const std::vector<int>& dims) const {
  require_defined("permute");
  unsigned seen = 0;
  for (const int dim : dims) seen |= 1U << normalize_dim("permute", dim, ndim());
  if (std::ssize(dims) != ndim() || seen != (1U << ndim()) - 1) {
    fail_argument("permute: [%s] is not an order for shape %s; list each of its %d dimensions once",
                  absl::StrJoin(dims, ", "), to_string(shape_), ndim());
  }
  Tensor view = *this;
  for (int dim = 0; dim < ndim(); ++dim) {
    const int source = normalize_dim("permute", dims[dim], ndim());
    view.shape_[dim] = shape_[source];
    view.strides_[dim] = strides_[source];
  }
  return view;
}

}  // namespace shardtensor
