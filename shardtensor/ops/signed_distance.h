#pragma once

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// These tensors are cut as the points are.
struct SignedDistance {
  /// There is one distance for each point. It is negative inside the surface.
  ShardTensor distances;
  /// This has the shape of the points, and holds the nearest place on the surface to each.
  ShardTensor closest_points;
  /// For each point, this is the int64 index of a triangle on which that place lies.
  ShardTensor faces;
};

struct SignedDistanceOptions {
  /// A point that is further than this from the surface gets this distance, with its sign. It is
  /// its own closest point, and its face is -1.
  std::optional<double> max_distance = {};
};

/// Measures from `points`, which are [..., 3], to a surface of triangles. `vertices` is [count, 3],
/// and `faces` has three integer indices for each triangle, as [triangles, 3] or in one dimension.
/// The distances and closest points have gradients, to the points and to the vertices.
///
/// A point is inside if the surface winds around it more than half a time. So vertices need not be
/// shared, and there may be small holes. Triangles without area are ignored, and those that turn
/// against most of the surface that they share edges with are flipped.
///
/// Collective. Every rank gets the whole surface, and the points stay where they are. On a GPU it
/// waits for the stream. It throws on every member of the mesh if an index is out of range, or a
/// coordinate is not within 1e60 of 0.
SignedDistance signed_distance(const Operand& vertices, const Operand& faces, const Operand& points,
                               const SignedDistanceOptions& options = {});

}  // namespace shardtensor
