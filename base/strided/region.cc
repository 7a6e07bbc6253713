#include "shardtensor/base/strided/region.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace shardtensor::internal {
namespace {

std::pair<int64_t, int64_t> address_range(const Region& region) {
  const int64_t first = reinterpret_cast<intptr_t>(region.data);
  const auto [low, high] = reach_of(region);
  return {first + low, first + high};
}

// Returns the bytes that a region spans within one `period`, or all of `period` if the region does
// not repeat with that period.
int64_t span_within(const Region& region, int64_t period) {
  int64_t span = item_size(region.dtype);
  for (int dim = 0; dim < region.shape.size(); ++dim) {
    if (region.strides[dim] % period != 0) {
      span += (region.shape[dim] - 1) * std::abs(region.strides[dim]);
    }
  }
  return std::min(span, period);
}

}  // namespace

bool Region::is_compact() const {
  int64_t expected = item_size(dtype);
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && strides[dim] != expected) return shape.numel() == 0;
    expected *= shape[dim];
  }
  return true;
}

Region Region::subregion(const Box& box) const {
  return {box.empty() ? data : data + dot(box.offset, strides),
          dtype,
          box.shape,
          strides,
          storage,
          device};
}

Region compact_region(const void* data, DType dtype, const Shape& shape, Device device) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), dtype,   shape,
          compact_strides(shape, item_size(dtype)),         nullptr, device};
}

std::pair<int64_t, int64_t> reach_of(const Region& region) {
  int64_t low = 0;
  int64_t high = item_size(region.dtype);
  for (int dim = 0; dim < region.shape.size(); ++dim) {
    const int64_t reach = (region.shape[dim] - 1) * region.strides[dim];
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

bool may_overlap(const Region& a, const Region& b) {
  if (a.shape.numel() == 0 || b.shape.numel() == 0) return false;
  const auto [a_low, a_high] = address_range(a);
  const auto [b_low, b_high] = address_range(b);
  if (a_high <= b_low || b_high <= a_low) return false;
  // The regions are disjoint if, modulo some stride, each keeps to its own bytes.
  return std::ranges::none_of(a.strides, [&, distance = b_low - a_low](int64_t stride) {
    const int64_t period = std::abs(stride);
    if (period == 0) return false;
    const int64_t phase = (distance % period + period) % period;
    return span_within(a, period) <= phase && phase + span_within(b, period) <= period;
  });
}

void for_each_box_in_range(const Shape& shape, int64_t first, int64_t count,
                           absl::FunctionRef<void(const Box&)> fn) {
  if (count == 0) return;
  Box box = whole(shape);
  if (count == shape.numel()) {
    fn(box);
    return;
  }
  const Shape strides = compact_strides(shape);
  while (count > 0) {
    // The next box is a run of whole slices of the outermost dimension that has a slice starting
    // here.
    int run = 0;
    while (first % strides[run] != 0 || strides[run] > count) ++run;
    for (int dim = 0; dim < shape.size(); ++dim) {
      box.offset[dim] = first / strides[dim] % shape[dim];
      box.shape[dim] = dim < run ? 1 : shape[dim];
    }
    box.shape[run] = std::min(count / strides[run], shape[run] - box.offset[run]);
    fn(box);
    first += box.shape[run] * strides[run];
    count -= box.shape[run] * strides[run];
  }
}

void for_each_shell(Box outer, const Box& inner, absl::FunctionRef<void(const Box&)> fn) {
  if (inner.empty()) {
    if (!outer.empty()) fn(outer);
    return;
  }
  for (int dim = 0; dim < outer.shape.size(); ++dim) {
    const auto shell = [&](int64_t start, int64_t stop) {
      outer.offset[dim] = start;
      outer.shape[dim] = stop - start;
      if (start < stop) fn(outer);
    };
    const int64_t outer_stop = outer.offset[dim] + outer.shape[dim];
    shell(outer.offset[dim], inner.offset[dim]);
    shell(inner.offset[dim] + inner.shape[dim], outer_stop);
    outer.offset[dim] = inner.offset[dim];
    outer.shape[dim] = inner.shape[dim];
  }
}

}  // namespace shardtensor::internal
