#include "shardtensor/core/bound_redistribution.h"

#include <algorithm>

#include "shardtensor/collectives/world_state.h"
#include "shardtensor/planner/routes/plan_cache.h"

namespace shardtensor::internal {
namespace {

constexpr size_t kMostTransfersKept = 256;

int64_t count_remote(const std::optional<BoundPlan>& plan, std::vector<Transfer> P2POps::* list,
                     int rank) {
  if (!plan) return 0;
  int64_t count = 0;
  for (const BoundPlan::BoundRound& round : plan->rounds()) {
    count += std::ranges::count_if(round.ops.*list,
                                   [&](const Transfer& transfer) { return transfer.peer != rank; });
  }
  return count;
}

}  // namespace

BoundRedistribution::BoundRedistribution(const MeshState& mesh, const Network& network,
                                         const Layout& source, const Layout& target,
                                         const Shards& shards, DType dtype)
    : network_(&network),
      source_(source),
      target_(target),
      source_strides_(shards[0].strides),
      target_strides_(shards[1].strides),
      dtype_(dtype) {
  const int rank = mesh.world.rank();
  Trace* trace = mesh.world.state().trace();
  const auto began = trace != nullptr ? Trace::Clock::now() : Trace::Clock::time_point();
  bool was_cached = false;
  const std::shared_ptr<const RedistributionRoute> route =
      PlanCache::global().get(PlanKey(source, target), &was_cached);
  reduction = route->reduction().value_or(ReduceOp::kSum);
  if (std::optional<Layout> between = route->intermediate(source, target, item_size(dtype))) {
    intermediate = std::make_shared<const Layout>(std::move(*between));
  } else {
    RedistributionPlan bound = route->bind(source, target, rank);
    if (route->reduction()) mesh.align_with_parallel_meshes(bound.plan.participants);
    plan.emplace(bound.plan, network, shards);
    starts_as_identity = bound.starts_as_identity;
  }

  if (trace == nullptr) return;
  trace->span("plan", "plan", began,
              {{"from", to_string(source)},
               {"to", to_string(target)},
               {"cache", was_cached ? "hit" : "miss"},
               {"sends", count_remote(plan, &P2POps::sends, rank)},
               {"receives", count_remote(plan, &P2POps::receives, rank)}});
}

bool BoundRedistribution::suits(const Network& network, const Layout& source, const Layout& target,
                                const Shards& shards, DType dtype) const {
  return source == source_ && target == target_ && dtype == dtype_ && &network == network_ &&
         shards[0].strides == source_strides_ && shards[1].strides == target_strides_;
}

RedistributionCache& RedistributionCache::of(const MeshState& mesh) {
  if (mesh.redistribution_cache == nullptr)
    mesh.redistribution_cache = std::make_shared<RedistributionCache>();
  return *mesh.redistribution_cache;
}

const std::shared_ptr<const Layout>& RedistributionCache::with_placements(
    const char* operation, const Layout& source, const std::vector<Placement>& placements) {
  const Replacement* found = replacements_.find([&](const Replacement& kept) {
    return kept.source == source && kept.placements == placements;
  });
  if (found != nullptr) return found->target;
  auto target = std::make_shared<const Layout>(source.with_placements(operation, placements));
  return replacements_.add({source, placements, std::move(target)}).target;
}

BoundRedistribution& RedistributionCache::bind(const MeshState& mesh, const Network& network,
                                               const Layout& source, const Layout& target,
                                               const BoundRedistribution::Shards& shards,
                                               DType dtype) {
  // A trace shows the plan of every move.
  if (mesh.world.state().trace() == nullptr) {
    const auto suits = [&](const BoundRedistribution& kept) {
      return kept.suits(network, source, target, shards, dtype);
    };
    BoundRedistribution* found = moves_.find(suits);
    if (found == nullptr) found = wide_moves_.find(suits);
    if (found != nullptr) {
      PlanCache::global().count_hit();
      return *found;
    }
  }
  BoundRedistribution move(mesh, network, source, target, shards, dtype);
  const bool is_wide = move.plan && move.plan->region_count() > kMostTransfersKept;
  return (is_wide ? wide_moves_ : moves_).add(std::move(move));
}

}  // namespace shardtensor::internal
