#include "shardtensor/core/halo_options_check.h"

#include <cmath>
#include <complex>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/planner/routes/runs.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Each repetition of a periodic edge, a reflecting one or a wall adds a box to the plan, so their
// number is limited.
constexpr int64_t kMostLaps = 1024;

void check_laps(const char* operation, int64_t width, int64_t extent, int dim) {
  if (width / extent < kMostLaps) return;
  fail_argument(
      "%s: width %d would repeat the %d cells of dimension %d at least %d "
      "times; use a smaller width",
      operation, width, extent, dim, kMostLaps);
}

void check_wall_values(const char* operation, const ShardTensor& values, int dim,
                       const ShardSpec& spec, DType dtype) {
  if (!values.defined()) {
    fail_argument(
        "%s: the values of a wall of dimension %d are undefined; pass a number or a tensor",
        operation, dim);
  }
  if (values.mesh() != spec.mesh()) {
    fail_argument(
        "%s: the values of a wall of dimension %d are on %s, and the field is on %s; redistribute "
        "them to the field's mesh",
        operation, dim, to_string(values.mesh()), to_string(spec.mesh()));
  }
  if (is_complex(values.dtype()) && !is_complex(dtype)) {
    fail_argument("%s: a wall of dimension %d has %s values for a %s field; take their real parts",
                  operation, dim, to_string(values.dtype()), to_string(dtype));
  }
  const Shape& shape = values.shape();
  const Shape face = shape.size() == spec.shape().size() ? with_extent(spec.shape(), dim, 1)
                                                         : without_dim(spec.shape(), dim);
  bool fits = shape.size() <= face.size();
  for (int back = 1; fits && back <= shape.size(); ++back) {
    const int64_t extent = shape[shape.size() - back];
    fits = extent == 1 || extent == face[face.size() - back];
  }
  if (fits) return;
  fail_argument(
      "%s: a wall of dimension %d has values of shape %s; give values that broadcast to the "
      "wall's shape, %s",
      operation, dim, to_string(shape), to_string(without_dim(spec.shape(), dim)));
}

void check_wall(const char* operation, const Edge& wall, int dim, const ShardSpec& spec,
                DType dtype) {
  const int64_t least = wall.centering == Centering::kNode ? 2 : 1;
  if (spec.shape()[dim] < least) {
    fail_argument(
        "%s: dimension %d has the extent %d, and its wall needs at least %d; use another edge, or "
        "the width 0",
        operation, dim, spec.shape()[dim], least);
  }
  const bool is_zero = wall.values == nullptr && wall.value.to<std::complex<double>>("") == 0.0;
  if (wall.kind == Edge::Kind::kNeumann) {
    if (!std::isfinite(wall.spacing) || wall.spacing < 0 || (wall.spacing == 0 && !is_zero)) {
      fail_argument(
          "%s: a Neumann wall of dimension %d has the spacing %g; give the distance between cells, "
          "as in Neumann(slope, {.spacing = dx})",
          operation, dim, wall.spacing);
    }
    if (is_zero) return;
  }
  if (!is_inexact(dtype)) {
    fail_argument(
        "%s: the field is %s, for which the only wall is Neumann(0); convert it with astype",
        operation, to_string(dtype));
  }
  if (wall.values != nullptr) check_wall_values(operation, *wall.values, dim, spec, dtype);
}

}  // namespace

void check_walls(const char* operation, HaloOptions& options, const ShardSpec& spec, DType dtype) {
  for (int dim = 0; dim < spec.shape().size(); ++dim) {
    const int64_t width = std::max(options.width[dim].before, options.width[dim].after);
    for (Edge* edge : {&options.boundary[dim].before, &options.boundary[dim].after}) {
      if (is_wall(*edge) && width == 0) *edge = Constant();
      if (!is_wall(*edge)) continue;
      check_wall(operation, *edge, dim, spec, dtype);
      check_laps(operation, width, spec.shape()[dim], dim);
    }
  }
}

HaloOptions checked_halo_options(const char* operation, HaloOptions options, const ShardSpec& spec,
                                 DType dtype) {
  const Shape& shape = spec.shape();
  if (options.boundary.empty()) options.boundary.resize(shape.size());
  const bool has_all_widths = std::ssize(options.width) == shape.size();
  if (!has_all_widths || std::ssize(options.boundary) != shape.size()) {
    fail_argument(
        "%s: got %d %s for shape %s; give one per dimension, with width 0 where there is no "
        "halo",
        operation, has_all_widths ? options.boundary.size() : options.width.size(),
        has_all_widths ? "boundaries" : "widths", to_string(shape));
  }
  check_walls(operation, options, spec, dtype);
  Shape padded = shape;
  const auto add_side = [&](int64_t width, Edge& edge, int dim) {
    if (width < 0 || __builtin_add_overflow(padded[dim], width, &padded[dim])) {
      fail_argument("%s: width %d on dimension %d %s; use a width of 0 or a few cells", operation,
                    width, dim, width < 0 ? "is negative" : "overflows 64 bits");
    }
    const bool repeats = edge.kind == Edge::Kind::kPeriodic || edge.kind == Edge::Kind::kReflect;
    if (repeats && shape[dim] > 1) check_laps(operation, width, shape[dim], dim);
    edge.value = edge.value.to(dtype, operation);
  };
  for (int dim = 0; dim < shape.size(); ++dim) {
    add_side(options.width[dim].before, options.boundary[dim].before, dim);
    add_side(options.width[dim].after, options.boundary[dim].after, dim);
  }
  check_shape(operation, padded, item_size(dtype));
  return options;
}

}  // namespace shardtensor::internal
