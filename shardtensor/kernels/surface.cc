#include "shardtensor/kernels/surface.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {
namespace {

constexpr size_t kTrianglesPerLeaf = 4;

// Builds a hierarchy by halving the triangles along the longest side of their centres' box.
class SurfaceHierarchy {
 public:
  explicit SurfaceHierarchy(const std::vector<SurfaceTriangle>& given) : given_(given) {
    std::vector<Entry> entries;
    entries.reserve(given.size());
    for (const SurfaceTriangle& triangle : given)
      entries.push_back({triangle.center(), std::ssize(entries)});
    triangles.reserve(given.size());
    nodes.reserve(given.size());
    add_subtree(entries);
  }

  // Returns -1 if the volume that the triangles enclose is negative, and otherwise 1.
  double orientation() const {
    double volume = 0;
    for (const SurfaceTriangle& triangle : triangles)
      volume += (triangle.corners[0] - nodes[0].center).dot(triangle.normal());
    return volume < 0 ? -1 : 1;
  }

  std::vector<SurfaceNode> nodes;
  // These are in the order of the leaves.
  std::vector<SurfaceTriangle> triangles;

 private:
  struct Entry {
    Vector3 center;
    int64_t triangle;
  };

  static void halve(std::span<Entry> entries) {
    Vector3 low = entries[0].center;
    Vector3 high = low;
    for (const Entry& entry : entries) {
      low = low.lower(entry.center);
      high = high.upper(entry.center);
    }
    const Vector3 sides = high - low;
    const auto longest = sides.x >= std::max(sides.y, sides.z) ? &Vector3::x
                         : sides.y >= sides.z                  ? &Vector3::y
                                                               : &Vector3::z;
    std::ranges::nth_element(entries, entries.begin() + std::ssize(entries) / 2, {},
                             [&](const Entry& entry) { return entry.center.*longest; });
  }

  // Returns the total area of the triangles.
  double add_subtree(std::span<Entry> entries) {
    const size_t index = nodes.size();
    nodes.emplace_back();
    SurfaceNode node = {};
    node.low = node.high = given_[entries[0].triangle].corners[0];
    node.first = std::ssize(triangles);
    double total = 0;
    const auto include = [&](const SurfaceNode& part, double area) {
      node.low = node.low.lower(part.low);
      node.high = node.high.upper(part.high);
      node.area = node.area + part.area;
      total += area;
      node.center = node.center + area / total * (part.center - node.center);
    };
    if (entries.size() <= kTrianglesPerLeaf) {
      node.count = std::ssize(entries);
      for (const Entry& entry : entries) {
        const SurfaceTriangle& triangle = triangles.emplace_back(given_[entry.triangle]);
        const auto& [a, b, c] = triangle.corners;
        SurfaceNode part = {};
        part.low = a.lower(b).lower(c);
        part.high = a.upper(b).upper(c);
        part.center = entry.center;
        part.area = 0.5 * triangle.normal();
        include(part, std::sqrt(triangle.normal().squared()) / 2);
      }
    } else {
      halve(entries);
      const size_t half = entries.size() / 2;
      for (const std::span<Entry> part : {entries.first(half), entries.subspan(half)}) {
        const size_t child = nodes.size();
        const double area = add_subtree(part);
        include(nodes[child], area);
      }
    }
    node.squared_radius = (node.high - node.center).upper(node.center - node.low).squared();
    node.after = std::ssize(nodes);
    nodes[index] = node;
    return total;
  }

  const std::vector<SurfaceTriangle>& given_;
};

// On the CPU, the result borrows the records.
template <typename Record>
Tensor records_on(Device device, std::vector<Record>& records) {
  const Tensor bytes =
      Tensor::borrow(records.data(), DType::kUInt8, {records.size() * sizeof(Record)});
  return device.is_cpu() ? bytes : bytes.to(device);
}

}  // namespace

void query_surface(const std::vector<SurfaceTriangle>& triangles, const Tensor& points,
                   double max_distance, const SurfaceResults& results) {
  if (points.numel() == 0) return;
  const Device device = points.device();
  SurfaceHierarchy hierarchy(triangles);
  const Tensor nodes = records_on(device, hierarchy.nodes);
  const Tensor leaves = records_on(device, hierarchy.triangles);
  const Tensor rows = contiguous(as_dtype(points, DType::kFloat64));
  kernels_for(device).query_surface(
      {device,
       DType::kFloat64,
       points.numel() / 3,
       {address_of(nodes), address_of(leaves), address_of(rows), address_of(results.distances),
        address_of(results.closest_points), address_of(results.faces), address_of(results.supports),
        address_of(results.normals)},
       {max_distance, hierarchy.orientation()}});
}

}  // namespace shardtensor::internal
