#include "shardtensor/planner/routes/parameter_plans.h"

#include <algorithm>
#include <utility>

namespace shardtensor::internal {

namespace {

// Returns the ranks along `axes` from the one at `place`, in row-major order.
Participants participants_along(const MeshTopology& topology, const std::vector<int>& axes,
                                Coordinate place, const std::vector<int>& replica_axes = {}) {
  const auto line = [&] {
    return std::make_shared<const std::vector<int>>(topology.section(axes, place).ranks());
  };
  Participants participants = {line()};
  const std::vector<int>& ranks = *participants.ranks;
  participants.index =
      static_cast<int>(std::ranges::find(ranks, topology.rank_at(place)) - ranks.begin());
  for (const int axis : replica_axes) place[axis] = 0;
  if (!replica_axes.empty()) participants.first_replicas = line();
  return participants;
}

}  // namespace

CommPlan plan_parameter_gather(std::span<const Layout* const> layouts, int axis,
                               const Coordinate& place) {
  CommPlan plan = {.pattern = Pattern::kAllGather,
                   .participants = participants_along(layouts[0]->topology(), {axis}, place)};
  Coordinate holder = place;
  for (holder[axis] = 0; holder[axis] < plan.participants.size(); ++holder[axis]) {
    const int rank = plan.participants.rank_at(holder[axis]);
    for (int tensor = 0; tensor < std::ssize(layouts); ++tensor) {
      Box box = layouts[tensor]->box_at(holder);
      // Along the dimensions that other axes shard, the gathered array has just this box.
      for (int dim = 0; dim < box.offset.size(); ++dim) {
        if (layouts[tensor]->placements()[axis] != Shard(dim)) box.offset[dim] = 0;
      }
      plan.receives.push_back({rank, {2 * tensor + 1, box}});
      if (holder == place) plan.sends.push_back({rank, {2 * tensor, whole(box.shape)}});
    }
  }
  return plan;
}

// One reduce-scatter along both kinds of axes would have each replica add in an order of its own.
std::vector<CommPlan> plan_gradient_sums(const MeshTopology& topology, const BucketAxes& axes,
                                         const Coordinate& place,
                                         std::span<const int64_t> lengths) {
  std::vector<CommPlan> stages;
  int own = 0;
  if (!axes.scattered.empty()) {
    // The ranks that meet in the second stage must get there after the same number of rounds.
    std::vector<int> alike = axes.replicas;
    alike.insert(alike.end(), axes.shared.begin(), axes.shared.end());
    const Participants participants = participants_along(topology, axes.scattered, place, alike);
    own = participants.index;
    stages.push_back(plan_flat_all_gather(participants, lengths).reversed());
  }
  if (!axes.shared.empty()) {
    const Box all = whole({lengths[own]});
    stages.push_back(plan_all_reduce(
        participants_along(topology, axes.shared, place, axes.replicas), ReduceOp::kSum,
        {stages.empty() ? kTerms : kScatteredSums, all}, {kSharedSums, all}));
  }
  return stages;
}

}  // namespace shardtensor::internal
