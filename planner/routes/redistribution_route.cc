#include "shardtensor/planner/routes/redistribution_route.h"

#include <algorithm>
#include <utility>

#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kPlanning = "redistribute";

// Returns a box of the global tensor as cells of a shard that holds the box `shard`.
ArrayCells cells_within(RedistributionPlan::Array array, const Box& box, const Box& shard) {
  return {array, relative_to(box, shard.offset)};
}

// Returns the most pieces of `fine` that one piece of `coarse` overlaps along `dim`.
int64_t most_pieces_overlapped(const Layout& coarse, const Layout& fine, int dim) {
  // Looking at each of more pieces would cost more than the rest of planning.
  constexpr int64_t kMostPiecesToScan = 1024;
  const int64_t pieces = coarse.pieces(dim);
  if (pieces == 1 || fine.pieces(dim) == 1) return fine.pieces(dim);
  if (pieces > kMostPiecesToScan) return ceil_div(fine.pieces(dim), pieces) + 1;
  const CutPoints coarse_points = coarse.cut_points(dim);
  const CutPoints fine_points = fine.cut_points(dim);
  int64_t most = 1;
  int64_t first = 0;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    if (coarse_points[piece] == coarse_points[piece + 1]) continue;
    while (fine_points[first + 1] <= coarse_points[piece]) ++first;
    int64_t last = first;
    while (fine_points[last + 1] < coarse_points[piece + 1]) ++last;
    most = std::max(most, last + 1 - first);
    first = last;
  }
  return most;
}

Layout with_axes_as(const Layout& layout, const std::vector<int>& axes, Placement placement) {
  std::vector<Placement> placements = layout.placements();
  for (const int axis : axes) placements[axis] = placement;
  return layout.with_placements(kPlanning, std::move(placements));
}

// Returns a dimension that no axis shards and that is long enough to cut into `parts`, if any is.
std::optional<int> free_dim(const Layout& layout, int64_t parts) {
  Shape free = layout.shape();
  for (const Placement placement : layout.placements()) {
    if (placement.is_shard()) free[placement.dim()] = 1;
  }
  if (free.empty()) return std::nullopt;
  const int dim = dim_to_split(free, parts);
  return free[dim] >= parts ? std::optional(dim) : std::nullopt;
}

}  // namespace

int64_t pending_terms(const Layout& layout) {
  int64_t terms = 1;
  for (int axis = 0; axis < layout.topology().axes(); ++axis) {
    if (layout.placements()[axis].is_partial()) terms *= layout.topology().shape()[axis];
  }
  return terms;
}

// Two terms are rounded only once in any dtype.
DType carrying_dtype(DType dtype, const Layout& source, const Layout& target) {
  if (!is_half(dtype) || pending_terms(source) <= std::max<int64_t>(pending_terms(target), 2))
    return dtype;
  const ReduceOp op = std::ranges::find_if(source.placements(), &Placement::is_partial)->op();
  return op == ReduceOp::kSum || op == ReduceOp::kProduct ? DType::kFloat32 : dtype;
}

RedistributionRoute::RedistributionRoute(const PlanKey& key) {
  const PlanKey::Side& source = key.source();
  const PlanKey::Side& target = key.target();
  const bool is_same_mesh = source.topology == target.topology;
  is_local_ = is_same_mesh;
  for (int axis = 0; axis < source.topology.axes(); ++axis) {
    const Placement from = source.placements[axis];
    const int64_t length = source.topology.shape()[axis];
    // Data stay in place on an axis that turns from Shard to Partial, or stays Partial, since each
    // rank's part is one term.
    const bool stays = is_same_mesh && target.placements[axis].is_partial() &&
                       (from.is_shard() || from == target.placements[axis]);
    if (stays || (is_same_mesh && (from.is_replicate() || length == 1))) {
      fetch_.push_back(Fetch::kOwnPlace);
    } else if (from.is_partial() && length > 1) {
      fetch_.push_back(Fetch::kAllTerms);
      reduction_ = from.op();
      terms_ *= length;
    } else {
      fetch_.push_back(from.is_shard() ? Fetch::kOwners : Fetch::kReplica);
    }
    is_local_ = is_local_ && fetch_.back() == Fetch::kOwnPlace;
  }

  for (int axis = 0; axis < target.topology.axes(); ++axis) {
    const Placement to = target.placements[axis];
    const std::optional<Placement> from =
        is_same_mesh ? std::optional(source.placements[axis]) : std::nullopt;
    if (to.is_partial() && !(from && (from->is_shard() || from == to)))
      leader_axes_.push_back(axis);
    if (to.is_replicate() && from != to) new_replicas_ *= target.topology.shape()[axis];
  }
  find_pattern(key);
}

// A collective along some axes may go with keeping a part of what is replicated along others.
void RedistributionRoute::find_pattern(const PlanKey& key) {
  const PlanKey::Side& source = key.source();
  const PlanKey::Side& target = key.target();
  if (source.topology != target.topology) {
    if (source.topology.size() == 1 && new_replicas_ == target.topology.size() && new_replicas_ > 1)
      pattern_ = Pattern::kBroadcast;
    return;
  }
  std::optional<Pattern> common;
  for (int axis = 0; axis < source.topology.axes(); ++axis) {
    const Placement from = source.placements[axis];
    const Placement to = target.placements[axis];
    if (reduction_ && from.is_replicate() && to.is_replicate()) replica_axes_.push_back(axis);
    if (source.topology.shape()[axis] == 1 || from == to || (from.is_replicate() && to.is_shard()))
      continue;
    Pattern pattern = Pattern::kSparse;
    if (from.is_shard() && to.is_replicate()) pattern = Pattern::kAllGather;
    if (from.is_partial() && to.is_shard()) pattern = Pattern::kReduceScatter;
    if (from.is_partial() && to.is_replicate()) pattern = Pattern::kAllReduce;
    common = common.value_or(pattern) == pattern ? pattern : Pattern::kSparse;
    pattern_axes_.push_back(axis);
  }
  pattern_ = common.value_or(Pattern::kSparse);
}

Pattern RedistributionRoute::pattern_for(const Layout& source, const Layout& target) const {
  if (source.shape().numel() == 0) return Pattern::kSparse;
  if (pattern_ == Pattern::kSparse || pattern_ == Pattern::kBroadcast) return pattern_;
  // The ranks along the axes must together hold all that each of them wants.
  const Layout together = with_axes_as(source, pattern_axes_, Replicate());
  const bool fits = lies_within(together, target) &&
                    (pattern_ != Pattern::kAllGather || lies_within(together, source));
  return fits ? pattern_ : Pattern::kSparse;
}

std::optional<Layout> RedistributionRoute::intermediate(const Layout& source, const Layout& target,
                                                        int64_t item_bytes) const {
  const int64_t bytes = source.shape().numel() * item_bytes;
  const bool has_few_peers = terms_ * new_replicas_ <= kFewRanks;
  if (bytes == 0 || (!reduction_ && has_few_peers) ||
      pattern_for(source, target) != Pattern::kSparse)
    return std::nullopt;

  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(fetch_); ++axis) {
    if (fetch_[axis] == (reduction_ ? Fetch::kAllTerms : Fetch::kOwners)) axes.push_back(axis);
  }
  if (!reduction_) {
    // Gathering all of a small tensor takes fewer messages than sending each replica its part.
    if (bytes > kSmallCollectiveBytes || source.topology() != target.topology())
      return std::nullopt;
    Layout gathered = with_axes_as(source, axes, Replicate());
    return gathered == target ? std::nullopt : std::optional(std::move(gathered));
  }
  int64_t shard_bytes = bytes;
  for (int dim = 0; dim < source.ndim(); ++dim) shard_bytes /= source.pieces(dim);
  const bool is_small = shard_bytes <= kSmallCollectiveBytes;
  if (has_few_peers && (is_small || terms_ * new_replicas_ == 2)) return std::nullopt;
  const std::optional<int> dim = is_small ? std::nullopt : free_dim(source, terms_);
  return with_axes_as(source, axes, dim ? Shard(*dim) : Replicate());
}

Participants RedistributionRoute::participants_at(const MeshTopology& topology,
                                                  const Coordinate& place) const {
  Coordinate first = place;
  int64_t index = 0;
  for (const int axis : pattern_axes_) {
    index = index * topology.shape()[axis] + place[axis];
    first[axis] = 0;
  }
  const std::lock_guard lock(mutex_);
  const auto line_from_first = [&] {
    std::shared_ptr<const std::vector<int>>& ranks = sections_[topology.rank_at(first)];
    if (ranks == nullptr)
      ranks =
          std::make_shared<const std::vector<int>>(topology.section(pattern_axes_, first).ranks());
    return ranks;
  };
  Participants participants = {line_from_first(), static_cast<int>(index)};
  for (const int axis : replica_axes_) first[axis] = 0;
  participants.first_replicas = line_from_first();
  return participants;
}

CommPlan RedistributionRoute::plan_along_axes(const Layout& source, const Layout& target,
                                              const Coordinate& place) const {
  using enum RedistributionPlan::Array;
  const MeshTopology& topology = source.topology();
  const Box held = source.box_at(place);
  const Box wanted = target.box_at(place);
  CommPlan plan = {.pattern = pattern_,
                   .op = reduction_.value_or(ReduceOp::kSum),
                   .participants = participants_at(topology, place)};
  const int rank = plan.participants.own_rank();
  if (pattern_ == Pattern::kAllGather) {
    plan.sends.push_back({rank, cells_within(kSource, intersect(held, wanted), held)});
    for (const int peer : *plan.participants.ranks) {
      const Box block = intersect(source.box_at(*topology.coordinate_of(peer)), wanted);
      plan.receives.push_back({peer, cells_within(kTarget, block, wanted)});
    }
    return plan;
  }
  plan.receives.push_back({rank, cells_within(kTarget, wanted, wanted)});
  if (pattern_ == Pattern::kAllReduce) {
    plan.sends.push_back({rank, cells_within(kSource, wanted, held)});
    return plan;
  }
  for (const int peer : *plan.participants.ranks) {
    plan.sends.push_back(
        {peer, cells_within(kSource, target.box_at(*topology.coordinate_of(peer)), held)});
  }
  return plan;
}

// The participants are the target's ranks, and then the source's rank if it is not among them.
CommPlan RedistributionRoute::plan_broadcast(const Layout& source, const Layout& target,
                                             int rank) const {
  const MeshTopology& topology = target.topology();
  const int root = source.topology().rank_at(0);
  const auto position_of = [&](int of_rank) {
    const std::optional<Coordinate> place = topology.coordinate_of(of_rank);
    return place ? topology.index_at(*place) : topology.size();
  };
  const bool is_target = position_of(rank) < topology.size();
  if (rank != root && !is_target) return {};

  const std::lock_guard lock(mutex_);
  std::shared_ptr<const std::vector<int>>& ranks = sections_[root];
  if (ranks == nullptr) {
    std::vector<int> listed = topology.ranks();
    if (position_of(root) == topology.size()) listed.push_back(root);
    ranks = std::make_shared<const std::vector<int>>(std::move(listed));
  }
  CommPlan plan = {.pattern = Pattern::kBroadcast,
                   .participants = {ranks, position_of(rank)},
                   .root = position_of(root)};
  const Box all = whole(source.shape());
  if (rank == root) plan.sends.push_back({root, {RedistributionPlan::kSource, all}});
  if (is_target) plan.receives.push_back({root, {RedistributionPlan::kTarget, all}});
  return plan;
}

// This class lists the messages of a route between two layouts.
class RedistributionRoute::SparseBinding {
 public:
  SparseBinding(const RedistributionRoute& route, const Layout& source, const Layout& target)
      : route_(route), source_(source), target_(target) {}

  // Appends the receives of the target rank at `place`, and returns how many distinct elements
  // arrive.
  int64_t add_receives(const Coordinate& place, std::vector<Message>& receives) const {
    if (std::ranges::any_of(route_.leader_axes_, [&](int axis) { return place[axis] != 0; }))
      return 0;
    const Box wanted = target_.box_at(place);
    int64_t elements = 0;
    source_.for_each_holder(wanted, sources_of(place), [&](const Coordinate& from, const Box& box) {
      const bool combines = !is_first_term(from);
      receives.push_back({source_.topology().rank_at(from),
                          cells_within(RedistributionPlan::kTarget, box, wanted), combines});
      if (!combines) elements += box.shape.numel();
    });
    return elements;
  }

  void add_sends(const Coordinate& place, std::vector<Message>& sends) const {
    Coordinate pattern = Shape::filled(target_.topology().axes(), Layout::kAny);
    for (int axis = 0; axis < place.size(); ++axis) {
      if (route_.fetch_[axis] == Fetch::kOwnPlace) pattern[axis] = place[axis];
    }
    for (const int axis : route_.leader_axes_) {
      if (pattern[axis] > 0) return;
      pattern[axis] = 0;
    }
    const Box held = source_.box_at(place);
    target_.for_each_holder(held, pattern, [&](const Coordinate& to, const Box& box) {
      if (box.empty() || !is_chosen_replica(place, to)) return;
      sends.push_back(
          {target_.topology().rank_at(to), cells_within(RedistributionPlan::kSource, box, held)});
    });
  }

  int most_peers() const {
    const int64_t ranks = std::max(source_.topology().size(), target_.topology().size());
    if (ranks <= kFewRanks || source_.shape().numel() == 0) return static_cast<int>(ranks);
    int64_t senders = route_.terms_;
    int64_t receivers = route_.new_replicas_;
    for (int dim = 0; dim < source_.ndim(); ++dim) {
      senders *= most_pieces_overlapped(target_, source_, dim);
      receivers *= most_pieces_overlapped(source_, target_, dim);
    }
    return static_cast<int>(std::min(std::max(senders, receivers), ranks));
  }

 private:
  // Returns the pattern of source coordinates that the target rank at `place` fetches from. A rank
  // on both meshes uses its own replica, and other ranks take the replicas in turn.
  Coordinate sources_of(const Coordinate& place) const {
    const MeshTopology& topology = source_.topology();
    Coordinate pattern = Shape::filled(topology.axes(), Layout::kAny);
    int64_t turn = target_.topology().index_at(place);
    for (int axis = 0; axis < topology.axes(); ++axis) {
      if (route_.fetch_[axis] == Fetch::kOwnPlace) pattern[axis] = place[axis];
      if (route_.fetch_[axis] != Fetch::kReplica) continue;
      const auto own = topology.coordinate_of(target_.topology().rank_at(place));
      pattern[axis] = own ? (*own)[axis] : turn % topology.shape()[axis];
      turn /= topology.shape()[axis];
    }
    return pattern;
  }

  bool is_chosen_replica(const Coordinate& from, const Coordinate& to) const {
    if (std::ranges::count(route_.fetch_, Fetch::kReplica) == 0) return true;
    return std::ranges::equal(sources_of(to), from, [](int64_t chosen, int64_t position) {
      return chosen == Layout::kAny || chosen == position;
    });
  }

  bool is_first_term(const Coordinate& from) const {
    for (int axis = 0; axis < from.size(); ++axis) {
      if (route_.fetch_[axis] == Fetch::kAllTerms && from[axis] != 0) return false;
    }
    return true;
  }

  const RedistributionRoute& route_;
  const Layout& source_;
  const Layout& target_;
};

RedistributionPlan RedistributionRoute::bind(const Layout& source, const Layout& target,
                                             int rank) const {
  const std::optional<Coordinate> source_place = source.topology().coordinate_of(rank);
  if (const Pattern pattern = pattern_for(source, target); pattern != Pattern::kSparse) {
    if (pattern == Pattern::kBroadcast) return {plan_broadcast(source, target, rank)};
    return {source_place ? plan_along_axes(source, target, *source_place) : CommPlan()};
  }

  const SparseBinding binding(*this, source, target);
  RedistributionPlan bound;
  CommPlan& plan = bound.plan;
  plan.op = reduction_.value_or(ReduceOp::kSum);
  plan.most_peers = binding.most_peers();
  plan.is_local = is_local_ || source == target;
  if (source_place) binding.add_sends(*source_place, plan.sends);
  if (const std::optional<Coordinate> place = target.topology().coordinate_of(rank)) {
    const int64_t fetched = binding.add_receives(*place, plan.receives);
    bound.starts_as_identity = std::ranges::any_of(target.placements(), &Placement::is_partial) &&
                               fetched < target.box_at(*place).shape.numel();
  }
  if (plan.is_local) {
    for (size_t index = 0; index < plan.receives.size(); ++index)
      plan.copies.push_back({plan.sends[index].cells, plan.receives[index].cells});
    plan.sends.clear();
    plan.receives.clear();
  }
  return bound;
}

}  // namespace shardtensor::internal
