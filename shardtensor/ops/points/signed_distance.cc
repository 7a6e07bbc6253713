#include "shardtensor/ops/signed_distance.h"

#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/surface.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/points/coordinates.h"
#include "shardtensor/ops/points/surface_orientation.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// This limit keeps the fourth power of a length finite.
constexpr double kLargestSurfaceCoordinate = 1e60;

// Returns the triangles that have area. Every rank has the same arguments, so all throw together.
std::vector<SurfaceTriangle> checked_triangles(const Tensor& vertices, const Tensor& faces) {
  const Tensor coordinates = compact_on_cpu(vertices, kWide);
  const double* given = coordinates.elements<double>();
  for (int64_t at = 0, count = coordinates.numel(); at < count; ++at) {
    if (!(std::abs(given[at]) <= kLargestSurfaceCoordinate))
      throw_invalid_argument(
          "vertex %d has the coordinate %g; they have to be finite, and within %g of 0", at / 3,
          given[at], kLargestSurfaceCoordinate);
  }
  const Tensor indices = compact_on_cpu(faces, DType::kInt64);
  const int64_t* index = indices.elements<int64_t>();
  std::vector<SurfaceTriangle> triangles;
  triangles.reserve(faces.numel() / 3);
  for (int64_t face = 0, count = faces.numel() / 3; face < count; ++face) {
    SurfaceTriangle triangle = {{}, {}, face};
    for (int corner = 0; corner < 3; ++corner) {
      const int64_t vertex = triangle.vertices[corner] = *index++;
      if (vertex < 0 || vertex >= vertices.shape()[0])
        throw_invalid_argument(
            "face %d has the vertex %s, but there are %d vertices, which count from 0", face,
            index_text(vertex, faces.dtype()), vertices.shape()[0]);
      triangle.corners[corner] = {given[3 * vertex], given[3 * vertex + 1], given[3 * vertex + 2]};
    }
    if (std::isnormal(triangle.normal().squared())) triangles.push_back(triangle);
  }
  if (triangles.empty())
    throw_invalid_argument("none of the %d triangles has any area; pass a surface",
                           faces.numel() / 3);
  orient_alike(triangles);
  return triangles;
}

// The inputs of this primitive are the vertices, the faces and whole points. Its outputs are those
// of `SurfaceResults`, the last two only if `serves_derivatives`.
class MeasureToSurface final : public Primitive {
 public:
  MeasureToSurface(double max_distance, bool serves_derivatives)
      : max_distance_(max_distance), serves_derivatives_(serves_derivatives) {}

  uint64_t hash() const override { return hash_of("MeasureToSurface", max_distance_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& points = inputs[2];
    const DeviceMesh& mesh = points.mesh();
    const auto whole_of = [&](const ShardTensor& x) {
      return reshard_if_needed(x, replicated_spec(mesh, x.shape())).local();
    };
    const Tensor vertices = whole_of(inputs[0]);
    const Tensor faces = whole_of(inputs[1]);
    check_coordinates("point", points, kLargestSurfaceCoordinate, mesh.state().cpu_members());

    const ShardSpec one_each = SpecBuilder(points.spec()).remove(points.ndim() - 1).spec();
    Tensors results = {allocate(operation(), one_each, kWide),
                       allocate(operation(), points.spec(), kWide),
                       allocate(operation(), one_each, DType::kInt64)};
    SurfaceResults parts = {results[0].local(), results[1].local(), results[2].local(), {}, {}};
    if (serves_derivatives_) {
      parts.supports =
          results.emplace_back(allocate(operation(), points.spec(), DType::kInt64)).local();
      parts.normals = results.emplace_back(allocate(operation(), points.spec(), kWide)).local();
    }
    if (mesh.is_member())
      query_surface(checked_triangles(vertices, faces), points.local(), max_distance_, parts);
    return results;
  }

 private:
  double max_distance_;
  bool serves_derivatives_;
};

ShardTensor dot_of_rows(const ShardTensor& a, const ShardTensor& b) {
  return dot(a, b, 1, {.keepdims = true});
}

// Returns the part of each vector that lies along its `direction`, which may be 0.
ShardTensor projected(const ShardTensor& vectors, const ShardTensor& direction) {
  const ShardTensor squared = dot_of_rows(direction, direction);
  return direction * (dot_of_rows(vectors, direction) / where(squared == 0, 1, squared));
}

// `found` has the distances, closest points, faces, supports and normals, as in `SurfaceResults`.
//
// A small move leaves each closest point inside the same corner, edge or triangle, where it is a
// projection. So this computes the results again with operators, which have derivatives of every
// order, and gives those derivatives to the values that were `found`.
void attach_derivatives(Tensors& found, const ShardTensor& vertices, const ShardTensor& points) {
  const auto as_rows = [](const ShardTensor& x, int64_t width) {
    return reshape(x, {x.shape().numel() / width, width});
  };
  const ShardTensor from = as_rows(points, 3);
  const ShardTensor supports = as_rows(found[3], 3);
  const ShardTensor table = converted_to(vertices, kWide);
  const auto corner = [&](int which) { return index_select(table, 0, select(supports, 1, which)); };
  const ShardTensor base = corner(0);
  const ShardTensor along = corner(1) - base;
  const ShardTensor third = corner(2) - base;
  const ShardTensor across = third - projected(third, along);
  const ShardTensor offset = from - base;
  const ShardTensor closest = where(as_rows(found[2], 1) < 0, from,
                                    base + projected(offset, along) + projected(offset, across));

  // On the surface a length has no derivative, but the height along the normal does.
  const ShardTensor gap = from - closest;
  const ShardTensor normals = as_rows(found[4], 3);
  const ShardTensor squared = dot_of_rows(gap, gap);
  const ShardTensor uses_normal = (dot_of_rows(normals, normals) > 0) | (squared == 0);
  const ShardTensor distances =
      where(uses_normal, dot_of_rows(gap, normals),
            sign(as_rows(found[0], 1)) * sqrt(where(uses_normal, 1, squared)));
  const auto attach = [](ShardTensor& value, const ShardTensor& formula) {
    value =
        value + reshard_if_needed(reshape(formula - formula.detach(), value.shape()), value.spec());
  };
  attach(found[0], distances);
  attach(found[1], closest);
}

}  // namespace

SignedDistance signed_distance(const Operand& vertices, const Operand& faces, const Operand& points,
                               const SignedDistanceOptions& options) {
  const std::vector<ShardTensor> operands =
      on_one_mesh("signed_distance", Operands{vertices, faces, points});
  const OperatorCall call("signed_distance", operands);
  const ShardTensor& corners = operands[0];
  const ShardTensor& triangles = operands[1];
  const DType dtype = real_result_type(std::array{corners, operands[2]});
  if (corners.ndim() != 2 || corners.shape()[1] != 3)
    throw_invalid_argument("the vertices have the shape %s, and have to be [count, 3]",
                           to_string(corners.shape()));
  if (const Shape& shape = operands[2].shape(); shape.empty() || shape[shape.size() - 1] != 3)
    throw_invalid_argument("the points have the shape %s, and have to be [..., 3]",
                           to_string(shape));
  if (const Shape& shape = triangles.shape();
      is_inexact(triangles.dtype()) || triangles.dtype() == DType::kBool ||
      !(shape.size() == 1 ? shape[0] % 3 == 0 : shape.size() == 2 && shape[1] == 3))
    throw_invalid_argument(
        "the faces are %s of shape %s, and have to be integers, [triangles, 3] or [3 * triangles]",
        to_string(triangles.dtype()), to_string(shape));
  const double max_distance = options.max_distance.value_or(HUGE_VAL);
  if (!(max_distance >= 0))
    throw_invalid_argument("max_distance is %g, and has to be 0 or more", max_distance);

  const ShardTensor queries =
      converted_to(reshard_if_needed(operands[2], whole_points_spec(operands[2])), kWide);
  const bool has_derivatives = is_differentiated(std::array{corners, queries});
  Tensors found = dispatch_all(MeasureToSurface(max_distance, has_derivatives),
                               std::array{corners.detach(), triangles, queries.detach()});
  if (has_derivatives) attach_derivatives(found, corners, queries);
  return {converted_to(found[0], dtype), converted_to(found[1], dtype), found[2]};
}

}  // namespace shardtensor
