#pragma once

#include <cstdint>

#include "shardtensor/base/box.h"
#include "shardtensor/base/export.h"

namespace shardtensor::internal {

/// Divides an array into equal chunks. A *chunk index* is a chunk's position in this grid, along
/// each dimension.
struct ChunkGrid {
  /// Returns the box of the indices of the chunks that overlap `box`.
  SHARDTENSOR_EXPORT Box indices_in(const Box& box) const;
  /// Returns the elements that a chunk covers, cut off at the array's ends.
  SHARDTENSOR_EXPORT Box box_at(const Shape& chunk_index) const;

  Shape shape;
  Shape chunks;
};

/// These convert between an index within `box` and its position `number` in the box's row-major
/// order.
SHARDTENSOR_EXPORT Shape unravel_index(const Box& box, int64_t number);
SHARDTENSOR_EXPORT int64_t ravel_index(const Box& box, const Shape& index);

}  // namespace shardtensor::internal
