#include "shardtensor/kernels/tiles.h"

#include <algorithm>

namespace shardtensor::internal {

Shape run_within(const Shape& shape, int64_t most) {
  Shape tile = shape;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    tile[dim] = std::max<int64_t>(std::min(shape[dim], most), 1);
    most /= std::max<int64_t>(shape[dim], 1);
  }
  return tile;
}

void for_each_tile_of(const Box& box, const Shape& tile, absl::FunctionRef<void(const Box&)> fn) {
  if (box.empty()) return;
  Shape counts = tile;
  for (int dim = 0; dim < tile.size(); ++dim) counts[dim] = ceil_div(box.shape[dim], tile[dim]);
  Shape index = Shape::filled(tile.size(), 0);
  Box own = box;
  do {
    for (int dim = 0; dim < tile.size(); ++dim) {
      own.offset[dim] = box.offset[dim] + index[dim] * tile[dim];
      own.shape[dim] = std::min(tile[dim], box.shape[dim] - index[dim] * tile[dim]);
    }
    fn(own);
  } while (advance(index, counts));
}

}  // namespace shardtensor::internal
