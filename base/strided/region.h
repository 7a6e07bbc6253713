#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "shardtensor/base/box.h"
#include "shardtensor/base/device.h"
#include "shardtensor/base/dtype.h"
#include "shardtensor/base/export.h"
#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

class Storage;

/// A region describes strided elements in memory that it does not own.
struct Region {
  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  Shape shape = {};
  Shape strides = {};  ///< Strides are in bytes, and may be zero or negative.
  /// This is the memory's owner, if known. A transport uses it to keep the memory alive after a
  /// failure.
  const Storage* storage = nullptr;
  /// On a GPU, whatever reads or writes the region does so on that GPU's current stream.
  Device device = {};

  int64_t bytes() const { return shape.numel() * item_size(dtype); }

  /// Returns whether the elements follow each other in row-major order with no gaps.
  SHARDTENSOR_EXPORT bool is_compact() const;

  SHARDTENSOR_EXPORT Region subregion(const Box& box) const;
};

/// Returns a row-major region over `data`. The caller has to know whether it may be written.
SHARDTENSOR_EXPORT Region compact_region(const void* data, DType dtype, const Shape& shape,
                                         Device device = {});

/// Returns the offsets from `data` of a region's lowest byte, and of the byte after its highest.
std::pair<int64_t, int64_t> reach_of(const Region& region);

/// Returns whether `a` and `b` may share an element. It recognises disjoint address ranges, and
/// interleaved fields of equal strides. For any other pair within one range it returns true.
bool may_overlap(const Region& a, const Region& b);

/// Calls `fn` in order on the few boxes that make up elements [first, first + count) of `shape`,
/// counted in row-major order.
void for_each_box_in_range(const Shape& shape, int64_t first, int64_t count,
                           absl::FunctionRef<void(const Box&)> fn);

/// Calls `fn` on the non-empty boxes that make up `outer` without `inner`, which lies within it.
void for_each_shell(Box outer, const Box& inner, absl::FunctionRef<void(const Box&)> fn);

}  // namespace shardtensor::internal
