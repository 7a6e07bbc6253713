#include "shardtensor/planner/routes/reshape_plan.h"

#include <utility>

namespace shardtensor::internal {
namespace {

// Calls `fn(box, within)` on the boxes of the grouped shape that make up the box `merged`, and on
// where each lies in that.
void for_each_unmerged(const GroupedShape& grouping, const Box& merged,
                       absl::FunctionRef<void(const Box&, const Box&)> fn) {
  if (merged.empty()) return;
  std::vector<std::vector<std::pair<Box, int64_t>>> runs(grouping.groups());
  Shape counts;
  for (int group = 0; group < grouping.groups(); ++group) {
    int64_t done = 0;
    for_each_box_in_range(grouping.part(grouping.shape, group), merged.offset[group],
                          merged.shape[group], [&](const Box& run) {
                            runs[group].emplace_back(run,
                                                     std::exchange(done, done + run.shape.numel()));
                          });
    counts.push_back(std::ssize(runs[group]));
  }
  Shape choice = Shape::filled(counts.size(), 0);
  do {
    Box box = whole(grouping.shape);
    Box within = merged;
    for (int group = 0; group < grouping.groups(); ++group) {
      const auto& [run, start] = runs[group][choice[group]];
      std::ranges::copy(run.offset, box.offset.begin() + grouping.bounds[group]);
      std::ranges::copy(run.shape, box.shape.begin() + grouping.bounds[group]);
      within.offset[group] = start;
      within.shape[group] = run.shape.numel();
    }
    fn(box, within);
  } while (advance(choice, counts));
}

// Returns the least merged box that holds `box`, which is not empty.
Box merged_hull(const GroupedShape& grouping, const Box& box) {
  Box hull;
  for (int group = 0; group < grouping.groups(); ++group) {
    const Shape strides = compact_strides(grouping.part(grouping.shape, group));
    hull.offset.push_back(dot(grouping.part(box.offset, group), strides));
    hull.shape.push_back(1 + dot(grouping.part(box.shape, group), strides) -
                         dot(Shape::filled(strides.size(), 1), strides));
  }
  return hull;
}

}  // namespace

MergePlan plan_merge(const GroupedShape& grouping, const Layout& unmerged, const Layout& merged,
                     const Coordinate& place) {
  const MeshTopology& topology = unmerged.topology();
  Coordinate pattern = place;
  int64_t holders = 1;
  for (int axis = 0; axis < pattern.size(); ++axis) {
    if (!unmerged.placements()[axis].is_shard()) continue;
    pattern[axis] = Layout::kAny;
    holders *= topology.shape()[axis];
  }
  MergePlan result = {{}, {.most_peers = static_cast<int>(holders), .is_one_to_one = true}};
  for_each_unmerged(grouping, merged.box_at(place), [&](const Box& box, const Box& within) {
    result.views.push_back({within, box.shape});
    const int array = static_cast<int>(result.views.size());
    unmerged.for_each_holder(box, pattern, [&](const Coordinate& holder, const Box& overlap) {
      result.plan.receives.push_back(
          {topology.rank_at(holder), {array, relative_to(overlap, box.offset)}});
    });
  });

  const Box own = unmerged.box_at(place);
  if (own.empty()) return result;
  const auto add_sends = [&](const Coordinate& receiver, const Box& /*overlap*/) {
    for_each_unmerged(grouping, merged.box_at(receiver),
                      [&](const Box& box, const Box& /*within*/) {
                        const Box overlap = intersect(box, own);
                        if (overlap.empty()) return;
                        result.plan.sends.push_back(
                            {topology.rank_at(receiver), {0, relative_to(overlap, own.offset)}});
                      });
  };
  merged.for_each_holder(merged_hull(grouping, own), pattern, add_sends);
  return result;
}

}  // namespace shardtensor::internal
