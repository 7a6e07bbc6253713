#include "shardtensor/ops/points/surface_orientation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardtensor/core/lineage.h"

namespace shardtensor::internal {
namespace {

// An edge is known by a hash of its ends' coordinates, since vertices need not be shared.
struct TriangleEdge {
  uint64_t key;
  // Edge i of triangle t has the index 3t + i.
  int64_t index;
  bool ascends;
};

// A join leads from an edge to the triangle on its other side.
struct EdgeJoin {
  int64_t triangle = -1;
  bool turns_against = false;
};

// Returns the join of each edge, or nothing if all edges pair off in opposite directions, as those
// of a sound surface do.
std::vector<EdgeJoin> joins_to_check(const std::vector<SurfaceTriangle>& triangles) {
  std::vector<TriangleEdge> edges;
  edges.reserve(3 * triangles.size());
  // The keys of two edges that run in opposite directions cancel in this sum.
  uint64_t balance = 0;
  for (const SurfaceTriangle& triangle : triangles) {
    uint64_t ends[3];
    // Adding 0 turns -0 into 0.
    std::ranges::transform(triangle.corners, ends, [](const Vector3& corner) {
      return hash_of("corner", corner.x + 0.0, corner.y + 0.0, corner.z + 0.0);
    });
    for (int side = 0; side < 3; ++side) {
      const auto [low, high] = std::minmax(ends[side], ends[(side + 1) % 3]);
      const TriangleEdge edge = {hash_of("edge", low, high), std::ssize(edges), low == ends[side]};
      balance += edge.ascends ? edge.key : -edge.key;
      edges.push_back(edge);
    }
  }
  if (balance == 0) return {};
  std::ranges::sort(edges, {}, &TriangleEdge::key);
  std::vector<EdgeJoin> joins(edges.size());
  for (size_t first = 0, end = 0; first < edges.size(); first = end) {
    while (end < edges.size() && edges[end].key == edges[first].key) ++end;
    if (end - first != 2) continue;
    const TriangleEdge& a = edges[first];
    const TriangleEdge& b = edges[first + 1];
    joins[a.index] = {b.index / 3, a.ascends == b.ascends};
    joins[b.index] = {a.index / 3, a.ascends == b.ascends};
  }
  return joins;
}

}  // namespace

void orient_alike(std::vector<SurfaceTriangle>& triangles) {
  const std::vector<EdgeJoin> joins = joins_to_check(triangles);
  if (joins.empty()) return;
  // This is 1 for a triangle that turns as the first of its patch does, -1 for one that turns
  // against that, and 0 for one that has not been reached.
  std::vector<int8_t> turns(triangles.size());
  std::vector<int64_t> patch;
  for (int64_t first = 0; first < std::ssize(triangles); ++first) {
    if (turns[first] != 0) continue;
    turns[first] = 1;
    patch = {first};
    // The patch takes the orientation that most of its area has.
    double vote = 0;
    for (size_t next = 0; next < patch.size(); ++next) {
      const int64_t from = patch[next];
      vote += turns[from] * std::sqrt(triangles[from].normal().squared());
      for (int side = 0; side < 3; ++side) {
        const auto [to, turns_against] = joins[3 * from + side];
        if (to < 0 || turns[to] != 0) continue;
        turns[to] = static_cast<int8_t>(turns_against ? -turns[from] : turns[from]);
        patch.push_back(to);
      }
    }
    for (const int64_t member : patch) {
      if ((turns[member] < 0) == (vote < 0)) continue;
      std::swap(triangles[member].corners[1], triangles[member].corners[2]);
      std::swap(triangles[member].vertices[1], triangles[member].vertices[2]);
    }
  }
}

}  // namespace shardtensor::internal
