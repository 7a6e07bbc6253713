#pragma once

#include <cstdint>

#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

struct Vector3 {
  friend constexpr Vector3 operator+(const Vector3& a, const Vector3& b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z};
  }
  friend constexpr Vector3 operator-(const Vector3& a, const Vector3& b) {
    return {a.x - b.x, a.y - b.y, a.z - b.z};
  }
  friend constexpr Vector3 operator*(double factor, const Vector3& a) {
    return {factor * a.x, factor * a.y, factor * a.z};
  }
  constexpr double dot(const Vector3& b) const { return x * b.x + y * b.y + z * b.z; }
  constexpr Vector3 cross(const Vector3& b) const {
    return {y * b.z - z * b.y, z * b.x - x * b.z, x * b.y - y * b.x};
  }
  constexpr double squared() const { return dot(*this); }
  constexpr Vector3 lower(const Vector3& b) const {
    return {x < b.x ? x : b.x, y < b.y ? y : b.y, z < b.z ? z : b.z};
  }
  constexpr Vector3 upper(const Vector3& b) const {
    return {x > b.x ? x : b.x, y > b.y ? y : b.y, z > b.z ? z : b.z};
  }

  double x;
  double y;
  double z;
};

struct SurfaceTriangle {
  /// Returns the normal, whose length is twice the area.
  constexpr Vector3 normal() const {
    return (corners[1] - corners[0]).cross(corners[2] - corners[0]);
  }
  constexpr Vector3 center() const { return 1.0 / 3 * (corners[0] + corners[1] + corners[2]); }

  Vector3 corners[3];
  int64_t vertices[3];
  int64_t face;
};

/// This is a node of a bounding-volume hierarchy of triangles. A node that is not a leaf is
/// followed by its first child's subtree, and then by its second child's.
struct SurfaceNode {
  Vector3 low;
  Vector3 high;
  /// This is the index of the first node after this one's subtree.
  int64_t after;
  /// A leaf has `count` triangles, from `first` on. Other nodes have the count 0.
  int64_t first;
  int64_t count;
  /// From afar, the triangles look like a flat piece at `center`, whose normal and area `area`
  /// gives. They all lie within a ball around that centre.
  Vector3 center;
  Vector3 area;
  double squared_radius;
};

/// In a surface query, one work item per point finds its signed distance from some triangles. All
/// real numbers are float64.
struct SurfaceQuery {
  /// The last two arrays serve derivatives, and may be null. `kSupports` gets the vertices of the
  /// corner, edge or triangle that the closest point is inside, filled up to three with the first.
  /// `kNormals` gets the outward unit normal for a point on the surface, and 0 for any other.
  enum Array : uint8_t {
    kNodes,
    kTriangles,
    kPoints,
    kDistances,
    kClosestPoints,
    kFaces,
    kSupports,
    kNormals
  };

  double max_distance;
  /// This is -1 if the triangles' normals point inward, and otherwise 1.
  double orientation;
};

}  // namespace shardtensor::internal
