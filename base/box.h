#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

#include "shardtensor/base/export.h"
#include "shardtensor/base/shape.h"

namespace shardtensor {

/// A box holds the indices from `offset` up to, but not including, `offset + shape`.
struct Box {
  Shape offset = {};
  Shape shape = {};

  bool empty() const { return shape.numel() == 0; }

  friend bool operator==(const Box&, const Box&) = default;
};

/// Formats a box as in "[0:2, 4:6]".
std::string to_string(const Box& box);
std::ostream& operator<<(std::ostream& out, const Box& box);

namespace internal {

/// Returns the box that covers all of `shape`.
SHARDTENSOR_EXPORT Box whole(const Shape& shape);

SHARDTENSOR_EXPORT Box intersect(const Box& a, const Box& b);

/// Returns `box` with its offset counted from `origin`.
SHARDTENSOR_EXPORT Box relative_to(const Box& box, const Shape& origin);

/// Cuts `box` along `dim` into `parts` of length ceil(extent / parts), and returns part `index`.
/// The last parts may be shorter or empty.
SHARDTENSOR_EXPORT Box part_of(const Box& box, int dim, int64_t parts, int64_t index);

/// Chooses the dimension to cut `shape` along, which must have at least one. It takes the first
/// that gives `parts` nearly equal parts, since that keeps them contiguous, or else the longest.
SHARDTENSOR_EXPORT int dim_to_split(const Shape& shape, int64_t parts);

}  // namespace internal
}  // namespace shardtensor
