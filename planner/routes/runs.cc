#include "shardtensor/planner/routes/runs.h"

#include <algorithm>
#include <cstdlib>
#include <span>

namespace shardtensor::internal {
namespace {

int64_t modulo(int64_t value, int64_t period) { return (value % period + period) % period; }

bool is_mirror(const Edge& edge) { return is_wall(edge) || edge.kind == Edge::Kind::kReflect; }

}  // namespace

Range repeated_part(Range range, int64_t extent, const Sides<Edge>& edges) {
  if (repeats_nothing(edges.before)) range.begin = std::max<int64_t>(range.begin, 0);
  if (repeats_nothing(edges.after)) range.end = std::min(range.end, extent);
  return range;
}

bool meets_walls(int64_t position, const Sides<Edge>& edges) {
  return is_mirror(position < 0 ? edges.before : edges.after) &&
         (is_wall(edges.before) || is_wall(edges.after));
}

Mirror mirror_of(int64_t position, int64_t extent, const Sides<Edge>& edges) {
  Mirror mirror = {{position, 1, INT64_MAX}, false, 0};
  auto& [source, step, length] = mirror.image;
  while (source < 0 || source >= extent) {
    const bool is_before = source < 0;
    const Edge& edge = is_before ? edges.before : edges.after;
    const int64_t outermost = is_before ? 0 : extent - 1;
    // The run ends where its positions stop being beyond this edge.
    if (is_before == (step > 0)) length = std::min(length, std::abs(source - outermost));
    if (!is_mirror(edge)) {
      mirror.image = {outermost, 0, length};
      return mirror;
    }
    const int64_t gap = is_wall(edge) && edge.centering == Centering::kCell ? 1 : 0;
    const int64_t image = 2 * outermost - source + (is_before ? -gap : gap);
    double weight = 0;
    if (edge.kind == Edge::Kind::kDirichlet) weight = 2;
    if (edge.kind == Edge::Kind::kNeumann)
      weight = static_cast<double>(std::abs(image - source)) * edge.spacing;
    (is_before ? mirror.weights.before : mirror.weights.after) += mirror.negates ? -weight : weight;
    mirror.negates ^= edge.kind == Edge::Kind::kDirichlet;
    source = image;
    step = -step;
  }
  length = std::min(length, step > 0 ? extent - source : source + 1);
  return mirror;
}

Image image_of(int64_t position, int64_t extent, const Sides<Edge>& edges) {
  if (position >= 0 && position < extent) return {position, 1, extent - position};
  if (meets_walls(position, edges)) return mirror_of(position, extent, edges).image;
  const Edge::Kind edge = (position < 0 ? edges.before : edges.after).kind;
  const int64_t outside = position < 0 ? -position : INT64_MAX;
  if (edge == Edge::Kind::kReplicate || extent == 1) {
    return {position < 0 ? 0 : extent - 1, 0, outside};
  }
  if (edge == Edge::Kind::kPeriodic) return {modulo(position, extent), 1, outside};
  const int64_t period = 2 * (extent - 1);
  const int64_t phase = modulo(position, period);
  if (phase < extent - 1) return {phase, 1, std::min(extent - 1 - phase, outside)};
  return {period - phase, -1, std::min(period - phase, outside)};
}

void add_runs(const Layout& layout, int dim, int64_t piece, Range range, const Sides<Edge>& edges,
              std::vector<Run>& runs) {
  const int64_t extent = layout.shape()[dim];
  if (extent == 0) return;
  const CutPoints points = layout.cut_points(dim);
  range = repeated_part(range, extent, edges);
  for (int64_t position = range.begin; position < range.end;) {
    const Image image = image_of(position, extent, edges);
    const int64_t owner = layout.piece_holding(dim, image.source);
    int64_t length = std::min(image.length, range.end - position);
    if (image.step > 0) length = std::min(length, points[owner + 1] - image.source);
    if (image.step < 0) length = std::min(length, image.source - points[owner] + 1);
    runs.push_back({piece, owner, position, length, image.source, image.step});
    position += length;
  }
}

int most_neighbors(const Layout& layout, absl::FunctionRef<bool(int dim)> reaches_out) {
  int64_t ranks = 1;
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    if (reaches_out(dim)) ranks *= std::min<int64_t>(layout.pieces(dim), 3);
  }
  return static_cast<int>(ranks);
}

void for_each_block(const Layout& layout, const std::vector<std::vector<Run>>& runs,
                    const Coordinate& place, absl::FunctionRef<void(const RunBlock&)> fn) {
  Shape counts;
  for (const std::vector<Run>& line : runs) counts.push_back(std::ssize(line));
  if (counts.numel() == 0) return;
  Shape choice = Shape::filled(layout.ndim(), 0);
  RunBlock block = {place, place, whole(choice), {0, whole(choice), choice}, 0};
  do {
    block.foreign_dims = 0;
    for (int dim = 0; dim < layout.ndim(); ++dim) {
      const Run& run = runs[dim][choice[dim]];
      block.foreign_dims += run.is_in_place() ? 0 : 1;
      layout.move_to_piece(dim, run.receiver, block.receiver);
      layout.move_to_piece(dim, run.owner, block.owner);
      block.positions.offset[dim] = run.position;
      block.cells.box.offset[dim] = run.source;
      block.positions.shape[dim] = block.cells.box.shape[dim] = run.length;
      block.cells.steps[dim] = run.step;
    }
    fn(block);
  } while (advance(choice, counts));
}

}  // namespace shardtensor::internal
