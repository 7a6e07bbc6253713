#pragma once

#include <vector>

#include "shardtensor/kernels/portable/surface_query.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// These compact tensors receive what `SurfaceQuery` describes. The last two may be undefined.
struct SurfaceResults {
  Tensor distances;
  Tensor closest_points;
  Tensor faces;
  Tensor supports;
  Tensor normals;
};

/// Measures from `points`, which are [..., 3], to one or more triangles that have area. The host
/// builds a bounding-volume hierarchy, and the points' device searches it.
void query_surface(const std::vector<SurfaceTriangle>& triangles, const Tensor& points,
                   double max_distance, const SurfaceResults& results);

}  // namespace shardtensor::internal
