#include "shardtensor/core/bound_redistribution.h"

#include <algorithm>

#include "shardtensor/collectives/world_state.h"
#include "shardtensor/planner/routes/plan_cache.h"

namespace shardtensor::internal {
namespace {

constexpr size_t kMostTransfersKept = 256;

void rebase(std::vector<Transfer>& transfers, const Region& from, const Region& to) {
  for (Transfer& transfer : transfers) {
    transfer.region.data = to.data + (transfer.region.data - from.data);
    transfer.region.storage = to.storage;
  }
}

int64_t count_remote(const std::vector<Message>& first, const std::vector<Message>& second,
                     int rank) {
  const auto is_remote = [&](const Message& message) { return message.peer != rank; };
  return std::ranges::count_if(first, is_remote) + std::ranges::count_if(second, is_remote);
}

}  // namespace

BoundRedistribution::End::End(ShardView placed, int rank) : layout(placed.layout) {
  if (const auto place = layout.topology().coordinate_of(rank)) {
    is_held = true;
    origin = layout.box_at(*place).offset;
    region = placed.local.region();
  }
}

bool BoundRedistribution::End::suits(ShardView placed) const {
  if (placed.layout != layout) return false;
  if (!is_held) return true;
  const Tensor& local = placed.local;
  const auto is_in_bytes = [&](int64_t elements, int64_t bytes) {
    return elements * item_size(region.dtype) == bytes;
  };
  return local.dtype() == region.dtype && local.device() == region.device &&
         std::ranges::equal(local.strides(), region.strides, is_in_bytes);
}

BoundRedistribution::BoundRedistribution(const MeshState& mesh, ShardView source, ShardView target)
    : source_(source, mesh.world.rank()), target_(target, mesh.world.rank()) {
  const int rank = mesh.world.rank();
  Trace* trace = mesh.world.state().trace();
  const auto began = trace != nullptr ? Trace::Clock::now() : Trace::Clock::time_point();
  bool was_cached = false;
  const std::shared_ptr<const RedistributionRoute> plan =
      PlanCache::global().get(PlanKey(source.layout, target.layout), &was_cached);
  const BoundPlan bound = plan->bind(source.layout, target.layout, rank);
  has_all_gather_round = bound.has_all_gather_round;
  communicates = bound.communicates;
  starts_as_identity = bound.starts_as_identity;
  reduction = plan->reduction().value_or(ReduceOp::kSum);
  const auto fill_in = [&](P2POps& ops, const Round& round, const End& from) {
    ops.sends.reserve(round.sends.size());
    ops.receives.reserve(round.receives.size());
    for (const Message& send : round.sends) ops.sends.push_back({send.peer, from.at(send.box)});
    for (const Message& receive : round.receives) {
      ops.receives.push_back({receive.peer, target_.at(receive.box),
                              receive.combines ? std::optional(reduction) : std::nullopt});
    }
  };
  fill_in(transfer_round, bound.transfer_round, source_);
  fill_in(all_gather_round, bound.all_gather_round, target_);
  if (trace == nullptr) return;
  trace->span(
      "plan", "plan", began,
      {{"from", to_string(source.layout)},
       {"to", to_string(target.layout)},
       {"cache", was_cached ? "hit" : "miss"},
       {"sends", count_remote(bound.transfer_round.sends, bound.all_gather_round.sends, rank)},
       {"receives",
        count_remote(bound.transfer_round.receives, bound.all_gather_round.receives, rank)}});
}

bool BoundRedistribution::suits(ShardView source, ShardView target) const {
  return source_.suits(source) && target_.suits(target);
}

void BoundRedistribution::aim_at(ShardView source, ShardView target) {
  const auto aim = [](End& end, const Tensor& local,
                      std::initializer_list<std::vector<Transfer>*> lists) {
    if (!end.is_held) return;
    const Region region = local.region();
    for (std::vector<Transfer>* list : lists) rebase(*list, end.region, region);
    end.region.data = region.data;
  };
  aim(source_, source.local, {&transfer_round.sends});
  aim(target_, target.local,
      {&transfer_round.receives, &all_gather_round.sends, &all_gather_round.receives});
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

const BoundRedistribution& RedistributionCache::bind(const MeshState& mesh, ShardView source,
                                                     ShardView target) {
  // A trace shows each move's plan.
  const bool is_traced = mesh.world.state().trace() != nullptr;
  if (BoundRedistribution* found = moves_.find([&](const BoundRedistribution& kept) {
        return !is_traced && kept.suits(source, target);
      })) {
    PlanCache::global().count_hit();
    found->aim_at(source, target);
    return *found;
  }
  BoundRedistribution move(mesh, source, target);
  const size_t transfers = move.transfer_round.sends.size() + move.transfer_round.receives.size() +
                           2 * move.all_gather_round.sends.size();
  return transfers <= kMostTransfersKept ? moves_.add(std::move(move))
                                         : wide_move_.emplace(std::move(move));
}

}  // namespace shardtensor::internal
