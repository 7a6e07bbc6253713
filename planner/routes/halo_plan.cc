#include "shardtensor/planner/routes/halo_plan.h"

#include <algorithm>

namespace shardtensor::internal {
namespace {

// One dimension of a layout, with its halo.
class Line {
 public:
  Line(const Layout& layout, const HaloOptions& options, int dim)
      : layout_(layout),
        dim_(dim),
        points_(layout.cut_points(dim)),
        extent_(layout.shape()[dim]),
        width_(options.width[dim]),
        edges_(options.boundary[dim]) {}

  // Returns the runs that make up a piece's padded range, except beyond edges that repeat no cells.
  std::vector<Run> runs_into(int64_t piece) const {
    std::vector<Run> runs;
    add_runs(layout_, dim_, piece,
             {points_[piece] - width_.before, points_[piece + 1] + width_.after}, edges_, runs);
    return runs;
  }

  // Returns the runs that `piece` owns, in the order in which each receiver lists them.
  std::vector<Run> runs_from(int64_t piece) const {
    std::vector<Run> runs;
    if (points_[piece] == points_[piece + 1]) return runs;
    // No ghost cell takes its value from further away than the width, measured round the ends if
    // need be.
    const int64_t reach = std::min(std::max(width_.before, width_.after), extent_);
    int64_t next = 0;
    for (const int64_t shift : {-extent_, int64_t{0}, extent_}) {
      const int64_t low = points_[piece] + shift - reach;
      const int64_t high = points_[piece + 1] + shift + reach;
      next = std::max(next, points_.piece_ending_after(low - 1));
      for (; next < points_.pieces() && points_[next] <= high; ++next) {
        for (const Run& run : runs_into(next)) {
          if (run.owner == piece) runs.push_back(run);
        }
      }
    }
    return runs;
  }

 private:
  const Layout& layout_;
  int dim_;
  CutPoints points_;
  int64_t extent_;
  Sides<int64_t> width_;
  Sides<Edge> edges_;
};

void add_fills(const Layout& layout, const HaloOptions& options, const Shape& origin,
               HaloPlan& plan) {
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const auto fill = [&](const Edge& edge, int64_t start, int64_t stop) {
      Box ghosts = options.corners ? whole(plan.padded_shape) : plan.owned;
      ghosts.offset[dim] = start;
      ghosts.shape[dim] = std::max<int64_t>(stop - start, 0);
      ghosts = intersect(ghosts, plan.managed);
      // A dimension with no cells has nothing to repeat, so its ghosts are 0 at any edge.
      const bool is_filled = edge.kind == Edge::Kind::kConstant || layout.shape()[dim] == 0;
      if (is_filled && !ghosts.empty()) plan.fills.push_back({edge.value, ghosts});
    };
    fill(options.boundary[dim].before, 0, -origin[dim]);
    fill(options.boundary[dim].after, layout.shape()[dim] - origin[dim], plan.padded_shape[dim]);
  }
}

// Narrows `plan.independent` along `dim` to the cells that no other rank's run is next to.
void exclude_dependent_cells(const std::vector<Run>& runs, int dim, int64_t owned_start,
                             Sides<int64_t> width, HaloPlan& plan) {
  int64_t low = 0;
  int64_t high = plan.owned.shape[dim];
  for (const Run& run : runs) {
    if (run.owner == run.receiver) continue;
    if (run.position < owned_start) {
      low = std::min(width.before, plan.owned.shape[dim]);
    } else {
      high = plan.owned.shape[dim] - width.after;
    }
  }
  plan.independent.offset[dim] += low;
  plan.independent.shape[dim] = std::max<int64_t>(high - low, 0);
}

}  // namespace

HaloPlan plan_halo(const Layout& layout, const HaloOptions& options, const Coordinate& place) {
  const Box box = layout.box_at(place);
  HaloPlan plan;
  Shape origin;  // The global index of the padded array's first cell.
  plan.owned.shape = box.shape;
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const Sides<int64_t> width = options.width[dim];
    origin.push_back(box.offset[dim] - width.before);
    plan.owned.offset.push_back(width.before);
    plan.padded_shape.push_back(width.before + box.shape[dim] + width.after);
    const auto kept = [](const Edge& edge, int64_t beyond) {
      return edge.kind == Edge::Kind::kKeep ? std::max<int64_t>(beyond, 0) : 0;
    };
    const int64_t before = kept(options.boundary[dim].before, -origin[dim]);
    const int64_t after = kept(options.boundary[dim].after,
                               origin[dim] + plan.padded_shape[dim] - layout.shape()[dim]);
    plan.managed.offset.push_back(before);
    plan.managed.shape.push_back(plan.padded_shape[dim] - before - after);
  }
  plan.independent = plan.owned;

  std::vector<std::vector<Run>> incoming;
  std::vector<std::vector<Run>> outgoing;
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const Line line(layout, options, dim);
    incoming.push_back(line.runs_into(layout.piece_at(dim, place)));
    outgoing.push_back(line.runs_from(layout.piece_at(dim, place)));
    exclude_dependent_cells(incoming.back(), dim, box.offset[dim], options.width[dim], plan);
  }

  const MeshTopology& topology = layout.topology();
  const auto is_filled = [&](const RunBlock& block) {
    return block.foreign_dims == 1 || (options.corners && block.foreign_dims > 1);
  };
  CommPlan& exchange = plan.exchange;
  exchange.most_peers = most_neighbors(
      layout, [&](int dim) { return options.width[dim].before + options.width[dim].after > 0; });
  for_each_block(layout, incoming, place, [&](const RunBlock& block) {
    if (!is_filled(block)) return;
    const ArrayCells ghosts = {0, relative_to(block.positions, origin)};
    if (block.owner == place) {
      exchange.copies.push_back({cells_from(block, origin), ghosts});
    } else {
      exchange.receives.push_back({topology.rank_at(block.owner), ghosts});
    }
  });
  for_each_block(layout, outgoing, place, [&](const RunBlock& block) {
    if (is_filled(block) && block.receiver != place)
      exchange.sends.push_back({topology.rank_at(block.receiver), cells_from(block, origin)});
  });
  plan.adjoint = exchange.reversed();
  add_fills(layout, options, origin, plan);
  return plan;
}

}  // namespace shardtensor::internal
