#pragma once

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/surface_query.h"

namespace shardtensor::internal {

/// This struct holds the nearest place to a point among the triangles that it has tried.
struct NearestPlace {
  /// Every candidate is a convex combination of the corners, so that the rounding in a sliver
  /// cannot give a place outside it.
  SHARDTENSOR_FN void try_triangle(const SurfaceTriangle& next) {
    const Vector3* corners = next.corners;
    const Vector3 normal = next.normal();
    double weights[3];
    for (int corner = 0; corner < 3; ++corner) {
      const int from = (corner + 1) % 3;
      const int to = (corner + 2) % 3;
      const Vector3 edge = corners[to] - corners[from];
      const Vector3 offset = point - corners[from];
      weights[corner] = normal.dot(edge.cross(offset));
      const double along = edge.dot(offset);
      if (along <= 0) {
        try_place(next, corners[from], 1 << from);
      } else if (along < edge.squared()) {
        try_place(next, corners[from] + along / edge.squared() * edge, 1 << from | 1 << to);
      }
    }
    if (!(weights[0] > 0 && weights[1] > 0 && weights[2] > 0)) return;
    const double total = weights[0] + weights[1] + weights[2];
    try_place(next,
              corners[0] + (weights[1] / total * (corners[1] - corners[0]) +
                            weights[2] / total * (corners[2] - corners[0])),
              0b111);
  }

  SHARDTENSOR_FN void try_place(const SurfaceTriangle& on, const Vector3& next, int its_support) {
    const double its_squared = (point - next).squared();
    if (!(its_squared < squared)) return;
    squared = its_squared;
    place = next;
    triangle = &on;
    support = its_support;
  }

  SHARDTENSOR_FN double squared_gap(const SurfaceNode& node) const {
    return (node.low - point).upper(point - node.high).upper({}).squared();
  }

  /// Goes through the hierarchy, to the nearer child first.
  SHARDTENSOR_FN void search(const SurfaceNode* nodes, const SurfaceTriangle* triangles) {
    struct Visit {
      int64_t node;
      double squared_gap;
    };
    // Each level of the hierarchy halves the triangles.
    Visit stack[64];
    stack[0] = {0, 0};
    for (int size = 1; size > 0;) {
      const Visit visit = stack[--size];
      if (visit.squared_gap >= squared) continue;
      const SurfaceNode& node = nodes[visit.node];
      for (int64_t at = 0; at < node.count; ++at) try_triangle(triangles[node.first + at]);
      if (node.count > 0) continue;
      const Visit first = {visit.node + 1, squared_gap(nodes[visit.node + 1])};
      const Visit second = {nodes[first.node].after, squared_gap(nodes[nodes[first.node].after])};
      const bool is_first_nearer = first.squared_gap <= second.squared_gap;
      stack[size++] = is_first_nearer ? second : first;
      stack[size++] = is_first_nearer ? first : second;
    }
  }

  Vector3 point;
  double squared;
  Vector3 place = point;
  const SurfaceTriangle* triangle = nullptr;
  /// This has a bit for each corner of the triangle that has a part in the place.
  int support = 0;
};

/// Returns the signed solid angle of a triangle, by Van Oosterom and Strackee's formula.
SHARDTENSOR_FN inline double solid_angle(const SurfaceTriangle& triangle, const Vector3& point) {
  const Vector3 a = triangle.corners[0] - point;
  const Vector3 b = triangle.corners[1] - point;
  const Vector3 c = triangle.corners[2] - point;
  const double to_a = std::sqrt(a.squared());
  const double to_b = std::sqrt(b.squared());
  const double to_c = std::sqrt(c.squared());
  return 2 * std::atan2(a.dot(b.cross(c)),
                        to_a * to_b * to_c + a.dot(b) * to_c + b.dot(c) * to_a + c.dot(a) * to_b);
}

/// Returns how often the surface winds around a point. A node that is more than `reach` times its
/// radius away counts as one flat piece.
SHARDTENSOR_FN inline double winding_number(const SurfaceNode* nodes,
                                            const SurfaceTriangle* triangles, const Vector3& point,
                                            double reach) {
  constexpr double kWholeSphere = 4 * 3.14159265358979323846;
  double angle = 0;
  for (int64_t index = 0; index < nodes[0].after;) {
    const SurfaceNode& node = nodes[index];
    const Vector3 offset = node.center - point;
    const double squared = offset.squared();
    if (squared > reach * reach * node.squared_radius) {
      angle += node.area.dot(offset) / (squared * std::sqrt(squared));
      index = node.after;
      continue;
    }
    for (int64_t at = 0; at < node.count; ++at)
      angle += solid_angle(triangles[node.first + at], point);
    ++index;
  }
  return angle / kWholeSphere;
}

/// A closed surface has whole winding numbers, so a rough one decides unless it is far from whole.
SHARDTENSOR_FN inline bool is_inside_surface(const SurfaceNode* nodes,
                                             const SurfaceTriangle* triangles,
                                             const Vector3& point) {
  double winding = std::abs(winding_number(nodes, triangles, point, 2));
  if (std::abs(winding - 0.5) < 0.35)
    winding = std::abs(winding_number(nodes, triangles, point, 8));
  return winding > 0.5;
}

/// Returns the unit normal of a triangle that points out of its body. Separate bodies may be turned
/// differently, so this tries both sides. If they are alike, the whole surface's `orientation`
/// decides.
SHARDTENSOR_FN inline Vector3 outward_normal(const SurfaceNode* nodes,
                                             const SurfaceTriangle* triangles,
                                             const SurfaceTriangle& triangle, double orientation) {
  const Vector3 across = triangle.normal();
  const Vector3 normal = orientation / std::sqrt(across.squared()) * across;
  const Vector3 center = triangle.center();
  // The step is scaled by a length and not by the area, so that it outgrows rounding at a sliver.
  double squared_size = 0;
  for (const Vector3& corner : triangle.corners) squared_size += (corner - center).squared();
  const Vector3 step = 1e-6 * std::sqrt(squared_size) * normal;
  const bool points_inward = is_inside_surface(nodes, triangles, center + step) &&
                             !is_inside_surface(nodes, triangles, center - step);
  return points_inward ? -1 * normal : normal;
}

SHARDTENSOR_FN inline void surface_query_item(const CompactArgs<SurfaceQuery>& args, int64_t item) {
  const auto* nodes = args.array<SurfaceNode>(SurfaceQuery::kNodes);
  const auto* triangles = args.array<SurfaceTriangle>(SurfaceQuery::kTriangles);
  const Vector3 point = args.array<Vector3>(SurfaceQuery::kPoints)[item];
  const double limit = args.operation.max_distance;
  // The search goes a little beyond the limit, so that rounding cannot hide a triangle at it.
  NearestPlace nearest = {point, limit * limit * (1 + 1e-9) + 1e-300};
  nearest.search(nodes, triangles);
  const bool is_found = nearest.triangle != nullptr && std::sqrt(nearest.squared) <= limit;
  const double distance = is_found ? std::sqrt(nearest.squared) : limit;
  args.array<double>(SurfaceQuery::kDistances)[item] =
      distance > 0 && is_inside_surface(nodes, triangles, point) ? -distance : distance;
  args.array<Vector3>(SurfaceQuery::kClosestPoints)[item] = is_found ? nearest.place : point;
  args.array<int64_t>(SurfaceQuery::kFaces)[item] = is_found ? nearest.triangle->face : -1;
  if (args.data[SurfaceQuery::kSupports] == nullptr) return;

  int64_t* support = args.array<int64_t>(SurfaceQuery::kSupports) + 3 * item;
  Vector3& normal = args.array<Vector3>(SurfaceQuery::kNormals)[item];
  const SurfaceTriangle& triangle = is_found ? *nearest.triangle : triangles[0];
  int count = 0;
  double squared_size = 0;
  support[0] = triangle.vertices[0];
  for (int corner = 0; corner < 3; ++corner) {
    if ((nearest.support >> corner & 1) != 0) support[count++] = triangle.vertices[corner];
    squared_size += triangle.corners[corner].squared();
  }
  for (; count < 3; ++count) support[count] = support[0];
  // This near, rounding decides in which direction the point lies from the surface.
  const bool is_on_surface = is_found && nearest.squared <= 1e-24 * squared_size;
  normal = is_on_surface ? outward_normal(nodes, triangles, triangle, args.operation.orientation)
                         : Vector3();
}

}  // namespace shardtensor::internal
