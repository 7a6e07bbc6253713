#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

#include "shardtensor/base/shape.h"

namespace shardtensor {

/// The indices from `offset` up to, but not including, `offset + shape`.
struct Box {
  Shape offset = {};
  Shape shape = {};

  bool empty() const { return shape.numel() == 0; }

  friend bool operator==(const Box&, const Box&) = default;
};

/// As in "[0:2, 4:6]".
std::string to_string(const Box& box);
std::ostream& operator<<(std::ostream& out, const Box& box);

namespace internal {

/// The box that covers all of `shape`.
Box whole(const Shape& shape);

Box intersect(const Box& a, const Box& b);

/// `box`, counted from `origin`.
Box relative_to(const Box& box, const Shape& origin);

/// Part `index` of `box`, cut along `dim` into `parts` of ceil(extent / parts). The last may be
/// shorter or empty.
Box part_of(const Box& box, int dim, int64_t parts, int64_t index);

/// The dimension to cut `shape` along: the first that gives `parts` nearly equal parts, which keeps
/// them contiguous, or else the longest. `shape` has at least one.
int dim_to_split(const Shape& shape, int64_t parts);

}  // namespace internal
}  // namespace shardtensor
