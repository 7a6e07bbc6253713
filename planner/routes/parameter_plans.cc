#include "shardtensor/planner/routes/parameter_plans.h"

#include <algorithm>
#include <utility>

namespace shardtensor::internal {

Participants participants_along(const MeshTopology& topology, const std::vector<int>& axes,
                                const Coordinate& place) {
  auto ranks = std::make_shared<const std::vector<int>>(topology.section(axes, place).ranks());
  const auto index = std::ranges::find(*ranks, topology.rank_at(place)) - ranks->begin();
  return {std::move(ranks), static_cast<int>(index)};
}

CommPlan plan_parameter_gather(std::span<const Layout* const> layouts, int axis,
                               const Coordinate& place) {
  CommPlan plan = {.pattern = Pattern::kAllGather,
                   .participants = participants_along(layouts[0]->topology(), {axis}, place)};
  Coordinate holder = place;
  for (holder[axis] = 0; holder[axis] < plan.participants.size(); ++holder[axis]) {
    const int rank = plan.participants.rank_at(holder[axis]);
    for (int tensor = 0; tensor < std::ssize(layouts); ++tensor) {
      const Box box = layouts[tensor]->box_at(holder);
      plan.receives.push_back({rank, {2 * tensor + 1, box}});
      if (holder == place) plan.sends.push_back({rank, {2 * tensor, whole(box.shape)}});
    }
  }
  return plan;
}

CommPlan plan_gradient_sums(Participants participants, std::span<const int64_t> lengths) {
  if (lengths.size() > 1) return plan_flat_all_gather(std::move(participants), lengths).reversed();
  const Box all = whole({lengths[0]});
  return plan_all_reduce(std::move(participants), ReduceOp::kSum, {1, all}, {0, all});
}

}  // namespace shardtensor::internal
