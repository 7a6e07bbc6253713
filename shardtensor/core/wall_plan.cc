#include "shardtensor/core/wall_plan.h"

#include <algorithm>
#include <complex>
#include <utility>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {
namespace {

// Returns the edge that copies the same cells as `edge` does, and changes none.
Edge plain_copying_edge(const Edge& edge) {
  if (is_wall(edge)) return {Edge::Kind::kNeumann, 0, edge.centering};
  return repeats_nothing(edge) ? Constant() : edge;
}

// The steps of later dimensions act on the result of this wall's, so along those the values are
// mirrored as the field is. Along earlier ones, they are continued beyond the walls.
void add_paddings(const HaloOptions& options, WallFace& face) {
  HaloOptions first;
  HaloOptions second;
  bool extrapolates = false;
  for (const int dim : face.field_dims) {
    if (dim == WallFace::kBroadcast || !options.corners) {
      face.shifts.push_back(dim == WallFace::kBroadcast ? 0 : options.width[dim].before);
      first.width.emplace_back(0);
      first.boundary.emplace_back();
      second.boundary.emplace_back();
      continue;
    }
    const auto edges_with = [&](const Edge& beyond_earlier_wall) {
      const auto edge_for = [&](const Edge& edge) {
        const bool is_earlier_wall = is_wall(edge) && dim < face.dim;
        extrapolates |= is_earlier_wall;
        return is_earlier_wall ? beyond_earlier_wall : plain_copying_edge(edge);
      };
      return Sides<Edge>(edge_for(options.boundary[dim].before),
                         edge_for(options.boundary[dim].after));
    };
    face.shifts.push_back(0);
    first.width.push_back(options.width[dim]);
    first.boundary.push_back(edges_with(ReplicateEdge()));
    second.boundary.push_back(edges_with(Reflect()));
  }
  second.width = first.width;
  face.paddings = {std::move(first)};
  if (extrapolates) face.paddings.push_back(std::move(second));
}

WallFace face_of_wall(const HaloOptions& options, int dim, bool is_after,
                      const ShardTensor& values) {
  WallFace face = {dim, is_after, values};
  const int ndim = static_cast<int>(options.width.size());
  for (int own = 0; own < values.ndim(); ++own) {
    const int aligned = ndim - values.ndim() + own;
    const int field_dim = values.ndim() < ndim && aligned <= dim ? aligned - 1 : aligned;
    face.field_dims.push_back(values.shape()[own] == 1 ? WallFace::kBroadcast : field_dim);
  }
  add_paddings(options, face);
  return face;
}

// Returns the cells of the padded array that walls may set.
Box cells_open_to_walls(const Shape& shape, const HaloOptions& options, const Box& owned) {
  Box open;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int64_t origin = owned.offset[dim] - options.width[dim].before;
    Range range = {origin, range_of(owned, dim).end + options.width[dim].after};
    range = repeated_part(range, shape[dim], options.boundary[dim]);
    open.offset.push_back(range.begin - origin);
    open.shape.push_back(std::max<int64_t>(range.length(), 0));
  }
  return open;
}

// Returns the step for one layer of ghost cells, without its box.
WallStep step_for_layer(const Mirror& mirror, int dim, const Sides<Edge>& edges,
                        std::span<const WallFace> faces) {
  WallStep step = {{}, mirror.negates, {}, {}};
  const auto number_of = [](const Edge& edge) {
    return is_wall(edge) ? edge.value.to<std::complex<double>>("") : 0.0;
  };
  const std::complex<double> offset = mirror.weights.before * number_of(edges.before) +
                                      mirror.weights.after * number_of(edges.after);
  if (offset != 0.0) step.offset = offset.imag() != 0 ? Scalar(offset) : Scalar(offset.real());
  for (size_t face = 0; face < faces.size(); ++face) {
    const double weight = faces[face].is_after ? mirror.weights.after : mirror.weights.before;
    if (faces[face].dim == dim && weight != 0) step.terms.push_back({face, weight});
  }
  return step;
}

// Adds a layer to `step` if it is the next along `dim` and does the same.
bool absorb_layer(WallStep& step, const WallStep& layer, int dim) {
  const auto offset_of = [](const WallStep& one) {
    return one.offset.value_or(0).to<std::complex<double>>("");
  };
  Box next = step.ghosts;
  next.offset[dim] += std::exchange(next.shape[dim], 1);
  const bool continues = next == layer.ghosts && step.negates == layer.negates &&
                         step.terms == layer.terms && offset_of(step) == offset_of(layer);
  if (continues) ++step.ghosts.shape[dim];
  return continues;
}

}  // namespace

Box WallFace::cells_for(const Box& ghosts) const {
  Box cells;
  for (int own = 0; own < shifts.size(); ++own) {
    const int field_dim = field_dims[own];
    cells.offset.push_back(field_dim == kBroadcast ? 0 : ghosts.offset[field_dim] - shifts[own]);
    cells.shape.push_back(field_dim == kBroadcast ? 1 : ghosts.shape[field_dim]);
  }
  return cells;
}

std::vector<WallFace> wall_faces(const Shape& shape, const HaloOptions& options) {
  std::vector<WallFace> faces;
  for (int dim = 0; dim < shape.size() && shape.numel() != 0; ++dim) {
    for (const bool is_after : {false, true}) {
      const Edge& edge = is_after ? options.boundary[dim].after : options.boundary[dim].before;
      if (edge.values != nullptr)
        faces.push_back(face_of_wall(options, dim, is_after, *edge.values));
    }
  }
  return faces;
}

std::vector<WallStep> wall_steps(const Shape& shape, const HaloOptions& options,
                                 std::span<const WallFace> faces, const Box& owned) {
  std::vector<WallStep> steps;
  if (shape.numel() == 0) return steps;
  const Box open = cells_open_to_walls(shape, options, owned);
  Box across = open;
  for (int dim = 0; dim < shape.size() && !options.corners; ++dim) {
    across.offset[dim] = options.width[dim].before;
    across.shape[dim] = owned.shape[dim];
  }
  for (int dim = 0; dim < shape.size(); ++dim) {
    const Sides<Edge>& edges = options.boundary[dim];
    const int64_t origin = owned.offset[dim] - options.width[dim].before;
    const auto add_layers = [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        if (!meets_walls(origin + index, edges)) return;
        WallStep layer =
            step_for_layer(mirror_of(origin + index, shape[dim], edges), dim, edges, faces);
        layer.ghosts = across;
        layer.ghosts.offset[dim] = index;
        layer.ghosts.shape[dim] = 1;
        if (layer.ghosts.empty() || !(layer.negates || layer.offset || !layer.terms.empty()))
          continue;
        if (steps.empty() || !absorb_layer(steps.back(), layer, dim))
          steps.push_back(std::move(layer));
      }
    };
    const Range range = range_of(open, dim);
    add_layers(range.begin, std::min(range.end, -origin));
    add_layers(std::max(range.begin, shape[dim] - origin), range.end);
  }
  return steps;
}

}  // namespace shardtensor::internal
