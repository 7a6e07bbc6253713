#include "shardtensor/planner/routes/window_plan.h"

namespace shardtensor::internal {

WindowPlan plan_windows(const Layout& layout, const std::vector<std::vector<Range>>& ranges,
                        const Edge& edge, const std::optional<Coordinate>& place) {
  WindowPlan plan;
  CommPlan& exchange = plan.exchange;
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
      if (run.receiver != run.owner) exchange.is_local = false;
      if (run.receiver == own) incoming[dim].push_back(run);
      if (run.owner == own) outgoing[dim].push_back(run);
    }
  }
  if (!place) return plan;

  const Shape origin = layout.box_at(*place).offset;
  const MeshTopology& topology = layout.topology();
  exchange.most_peers = most_neighbors(layout, [&](int dim) { return !ranges[dim].empty(); });
  for_each_block(layout, incoming, *place, [&](const RunBlock& block) {
    if (block.foreign_dims == 0) return;
    plan.patches.push_back(block.positions);
    const ArrayCells patch = {static_cast<int>(plan.patches.size()), whole(block.positions.shape)};
    if (block.owner == *place) return exchange.copies.push_back({cells_from(block, origin), patch});
    exchange.receives.push_back({topology.rank_at(block.owner), patch});
  });
  for_each_block(layout, outgoing, *place, [&](const RunBlock& block) {
    if (block.receiver != *place)
      exchange.sends.push_back({topology.rank_at(block.receiver), cells_from(block, origin)});
  });
  return plan;
}

}  // namespace shardtensor::internal
