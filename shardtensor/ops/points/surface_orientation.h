#pragma once

#include <vector>

#include "shardtensor/kernels/portable/surface_query.h"

namespace shardtensor::internal {

/// Flips the triangles that turn against most of the area that they are joined to. Two triangles
/// are joined if they, and no others, have an edge between the same two places.
void orient_alike(std::vector<SurfaceTriangle>& triangles);

}  // namespace shardtensor::internal
