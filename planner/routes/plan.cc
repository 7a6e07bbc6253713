#include "shardtensor/planner/routes/plan.h"

#include <algorithm>

namespace shardtensor::internal {
namespace {

// Up to this many elements, summed over terms and replicas, a second round costs more than it
// saves.
constexpr int64_t kSmallReduction = 32768;
constexpr int64_t kMostUnsharedPairs = 256;

constexpr size_t kFewPeers = 3;

}  // namespace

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
    if (reduction_ && to.is_replicate() && from != to) {
      splits_.push_back(
          {axis, from && from->is_shard() ? std::optional(from->dim()) : std::nullopt});
      sharers_ *= target.topology.shape()[axis];
    }
  }
  // Splits that follow the source's cuts come first, which gives each rank a share that it has a
  // term of.
  std::ranges::stable_partition(splits_, [](const Split& split) { return split.dim.has_value(); });
}

std::vector<int> RedistributionRoute::reduced_axes() const {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(fetch_); ++axis) {
    if (fetch_[axis] == Fetch::kAllTerms) axes.push_back(axis);
  }
  return axes;
}

// A route together with its two layouts.
class RedistributionRoute::Binding {
 public:
  Binding(const RedistributionRoute& route, const Layout& source, const Layout& target)
      : route_(route), source_(source), target_(target) {
    const int64_t pairs = route.terms_ * route.sharers_;
    is_shared_ = route.sharers_ > 1 &&
                 (pairs > kMostUnsharedPairs || source.shape().numel() > kSmallReduction / pairs);
  }

  bool is_shared() const { return is_shared_; }

  bool is_leader(const Coordinate& place) const {
    return std::ranges::all_of(route_.leader_axes_, [&](int axis) { return place[axis] == 0; });
  }

  // Appends the receives of the target rank at `place`, and returns how many distinct elements
  // arrive.
  int64_t add_receives(const Coordinate& place, std::vector<Message>& receives) const {
    const std::optional<Box> wanted = share_at(place, target_.box_at(place));
    if (!wanted) return 0;
    int64_t elements = 0;
    source_.for_each_holder(*wanted, sources_of(place),
                            [&](const Coordinate& from, const Box& box) {
                              const bool combines = !is_first_term(from);
                              receives.push_back({source_.topology().rank_at(from), box, combines});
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
    target_.for_each_holder(source_.box_at(place), pattern, [&](const Coordinate& to, Box box) {
      if (!is_chosen_replica(place, to)) return;
      if (is_shared_) {
        const std::optional<Box> share = share_at(to, target_.box_at(to));
        if (!share) return;
        box = intersect(box, *share);
      }
      if (!box.empty()) sends.push_back({target_.topology().rank_at(to), box});
    });
  }

  void add_all_gather(const Coordinate& place, Round& round) const {
    const Box box = target_.box_at(place);
    const std::optional<Box> own = share_at(place, box);
    Coordinate pattern = place;
    for (const Split& split : route_.splits_) pattern[split.axis] = Layout::kAny;
    target_.for_each_holder(box, pattern, [&](const Coordinate& other, const Box& /*same*/) {
      if (other == place) return;
      const int peer = target_.topology().rank_at(other);
      if (own) round.sends.push_back({peer, *own});
      if (const std::optional<Box> theirs = share_at(other, box)) {
        round.receives.push_back({peer, *theirs});
      }
    });
  }

 private:
  // Returns the part of its `box` that the target rank at `place` fetches, unless that part is
  // empty.
  std::optional<Box> share_at(const Coordinate& place, Box box) const {
    if (!is_shared_) return box;
    for (const Split& split : route_.splits_) {
      const int64_t parts = target_.topology().shape()[split.axis];
      if (box.shape.empty()) {
        if (place[split.axis] != 0) return std::nullopt;
        continue;
      }
      box = part_of(box, split.dim.value_or(dim_to_split(box.shape, parts)), parts,
                    place[split.axis]);
    }
    return box.empty() ? std::nullopt : std::optional(box);
  }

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
  bool is_shared_;
};

BoundPlan RedistributionRoute::bind(const Layout& source, const Layout& target, int rank) const {
  const Binding binding(*this, source, target);
  BoundPlan bound;
  bound.transfer_round.sends.reserve(kFewPeers);
  bound.transfer_round.receives.reserve(kFewPeers);
  bound.has_all_gather_round = binding.is_shared();
  bound.communicates = !is_local_ && source != target;
  if (const std::optional<Coordinate> place = source.topology().coordinate_of(rank)) {
    binding.add_sends(*place, bound.transfer_round.sends);
  }
  if (const std::optional<Coordinate> place = target.topology().coordinate_of(rank)) {
    int64_t fetched = 0;
    if (binding.is_leader(*place)) {
      fetched = binding.add_receives(*place, bound.transfer_round.receives);
      if (bound.has_all_gather_round) binding.add_all_gather(*place, bound.all_gather_round);
    }
    bound.starts_as_identity = std::ranges::any_of(target.placements(), &Placement::is_partial) &&
                               fetched < target.box_at(*place).shape.numel();
  }
  return bound;
}

}  // namespace shardtensor::internal
