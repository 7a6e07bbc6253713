#include "shardtensor/planner/routes/chunk_grid.h"

#include <algorithm>

namespace shardtensor::internal {

Box ChunkGrid::indices_in(const Box& box) const {
  Box chunk_indices = box;
  for (int dim = 0; dim < shape.size(); ++dim) {
    chunk_indices.offset[dim] /= chunks[dim];
    if (box.shape[dim] > 0)
      chunk_indices.shape[dim] =
          (box.offset[dim] + box.shape[dim] - 1) / chunks[dim] + 1 - chunk_indices.offset[dim];
  }
  return chunk_indices;
}

Box ChunkGrid::box_at(const Shape& chunk_index) const {
  Box box = {chunk_index, chunks};
  for (int dim = 0; dim < shape.size(); ++dim) {
    box.offset[dim] *= chunks[dim];
    box.shape[dim] = std::min(chunks[dim], shape[dim] - box.offset[dim]);
  }
  return box;
}

Shape unravel_index(const Box& box, int64_t number) {
  Shape index = box.offset;
  for (int dim = index.size() - 1; dim >= 0; number /= box.shape[dim--])
    index[dim] += number % box.shape[dim];
  return index;
}

int64_t ravel_index(const Box& box, const Shape& index) {
  int64_t number = 0;
  for (int dim = 0; dim < index.size(); ++dim)
    number = number * box.shape[dim] + index[dim] - box.offset[dim];
  return number;
}

}  // namespace shardtensor::internal
