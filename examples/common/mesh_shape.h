#pragma once

#include <cmath>

#include "shardtensor/base/shape.h"

namespace examples {

/// Returns the shape of the squarest two-axis mesh of this many `ranks`, such as {4, 3} for 12.
/// Of all such meshes, it gives a square grid the shortest borders between its shards.
inline shardtensor::Shape squarest_mesh_shape(int ranks) {
  int columns = static_cast<int>(std::sqrt(ranks));
  while (ranks % columns != 0) --columns;
  return {ranks / columns, columns};
}

}  // namespace examples
