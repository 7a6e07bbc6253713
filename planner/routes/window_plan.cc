#include "shardtensor/planner/routes/window_plan.h"

namespace shardtensor::internal {

WindowPlan plan_windows(const Layout& layout, const std::vector<std::vector<Range>>& ranges,
                        const Edge& edge, const std::optional<Coordinate>& place) {
  WindowPlan plan;
  if (layout.shape().numel() == 0) return plan;
  std::vector<std::vector<Run>> incoming(layout.ndim());
  std::vector<std::vector<Run>> outgoing(layout.ndim());
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const int64_t own = place ? layout.piece_at(dim, *place) : 0;
    const CutPoints points = layout.cut_points(dim);
    std::vector<Run> runs;
    if (ranges[dim].empty()) add_runs(layout, dim, own, {points[own], points[own + 1]}, edge, runs);
    for (int64_t piece = 0; piece < std::ssize(ranges[dim]); ++piece)
      add_runs(layout, dim, piece, ranges[dim][piece], edge, runs);
    for (const Run& run : runs) {
      plan.communicates = plan.communicates || run.receiver != run.owner;
      if (run.receiver == own) incoming[dim].push_back(run);
      if (run.owner == own) outgoing[dim].push_back(run);
    }
  }
  if (!place) return plan;

  const Shape origin = layout.box_at(*place).offset;
  const auto patch_of = [&](const Coordinate& peer, const RunBlock& block) {
    return WindowPlan::Patch{layout.topology().rank_at(peer),
                             block.positions,
                             {relative_to(block.cells.box, origin), block.cells.steps}};
  };
  for_each_block(layout, incoming, *place, [&](const RunBlock& block) {
    plan.wanted.push_back(patch_of(block.owner, block));
  });
  for_each_block(layout, outgoing, *place, [&](const RunBlock& block) {
    if (block.receiver != *place) plan.served.push_back(patch_of(block.receiver, block));
  });
  return plan;
}

}  // namespace shardtensor::internal
