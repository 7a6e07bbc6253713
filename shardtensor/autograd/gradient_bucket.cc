#include "shardtensor/autograd/gradient_bucket.h"

#include <algorithm>
#include <utility>

#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/mesh/mesh_call.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/flat.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kSumming = "backward";

// Up to this many bytes in all, one round in which each rank sums everything is quicker.
constexpr int64_t kSmallBucket = 64 << 10;

}  // namespace

std::optional<GradientBucket::Route> GradientBucket::route_for(const LeafTerm& term) {
  const ShardSpec& pending = term.gradient.spec();
  if (!has_partial(pending) || has_partial(term.spec())) return std::nullopt;
  Route route = {pending.mesh(), {}, term.gradient.dtype(), true};
  for (int axis = 0; axis < route.mesh.shape().size(); ++axis) {
    const Placement placement = pending.placements()[axis];
    if (!placement.is_partial() || route.mesh.shape()[axis] == 1) continue;
    if (placement != Partial()) return std::nullopt;
    route.axes.push_back(axis);
    route.is_replicated &= term.spec().placements()[axis].is_replicate();
  }
  if (route.axes.empty() || !lies_within(without_partial(pending).layout(), term.spec().layout()))
    return std::nullopt;
  return route;
}

GradientBucket::~GradientBucket() {
  try {
    if (request_) route_.mesh.state().members->wait(*request_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The mesh has failed, and says so in the next call.
  }
}

void GradientBucket::add(LeafTerm term) {
  bytes_ += term.spec().shape().numel() * item_size(route_.dtype);
  specs_.add(term.gradient.spec().layout().fingerprint()).add(term.spec().layout().fingerprint());
  lineage_.add(term.lineage);
  terms_.push_back(std::move(term));
}

Tensor GradientBucket::packed_for(int rank) const {
  std::vector<Tensor> parts;
  parts.reserve(terms_.size());
  for (const LeafTerm& term : terms_) {
    parts.push_back(term.gradient.local().slice(
        relative_to(term.spec().box(rank), term.gradient.local_box().offset)));
  }
  return packed(parts);
}

Region GradientBucket::share_of(const Tensor& flat, size_t peer) const {
  return flat.region().subregion(
      part_of(whole(flat.shape()), 0, std::ssize(peers_), static_cast<int64_t>(peer)));
}

void GradientBucket::begin_round(const P2POps& ops) {
  const LineageScope scope(&route_.mesh.state(), lineage_.value());
  request_ = route_.mesh.state().members->start(
      {.operation = kSumming, .dtype = route_.dtype, .specs = specs_}, ops);
}

void GradientBucket::start() {
  const MeshState& mesh = route_.mesh.state();
  int64_t count = 1;
  for (const int axis : route_.axes) count *= mesh.topology.shape()[axis];
  is_in_shares_ = route_.is_replicated && count > 2 && bytes_ > kSmallBucket / count;
  if (!mesh.coordinate) return;

  const MeshCall call(mesh, kSumming, terms_[0].gradient);
  peers_ = mesh.topology.section(route_.axes, *mesh.coordinate).ranks();
  const size_t own = std::ranges::find(peers_, mesh.world.rank()) - peers_.begin();
  for (const int peer : peers_) {
    outgoing_.push_back(route_.is_replicated && !outgoing_.empty() ? outgoing_[0]
                                                                   : packed_for(peer));
  }
  for (LeafTerm& term : terms_) term.gradient = {};
  sums_ = Tensor::empty(outgoing_[own].shape(), route_.dtype, mesh.device);
  P2POps ops;
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    ops.sends.push_back(
        {peers_[peer], is_in_shares_ ? share_of(outgoing_[peer], peer) : outgoing_[peer].region()});
    ops.receives.push_back({peers_[peer], is_in_shares_ ? share_of(sums_, own) : sums_.region(),
                            peer > 0 ? std::optional(ReduceOp::kSum) : std::nullopt});
  }
  begin_round(ops);
}

bool GradientBucket::advance(std::vector<LeafTerm>& summed) {
  const MeshState& mesh = route_.mesh.state();
  if (request_) {
    const TracedCall call(mesh.world, kSumming, route_.mesh);
    mesh.members->wait(*std::exchange(request_, std::nullopt));
    outgoing_.clear();
  }
  if (std::exchange(is_in_shares_, false)) {
    const size_t own = std::ranges::find(peers_, mesh.world.rank()) - peers_.begin();
    P2POps ops;
    for (size_t peer = 0; peer < peers_.size(); ++peer) {
      if (peer == own) continue;
      ops.sends.push_back({peers_[peer], share_of(sums_, own)});
      ops.receives.push_back({peers_[peer], share_of(sums_, peer)});
    }
    if (mesh.coordinate) begin_round(ops);
    return false;
  }
  std::vector<Tensor> parts;
  for (LeafTerm& term : terms_) {
    term.gradient = with_lineage(allocate(kSumming, term.spec(), route_.dtype), term.lineage);
    parts.push_back(term.gradient.local());
    summed.push_back(std::move(term));
  }
  if (mesh.coordinate) unpack(sums_, parts);
  return true;
}

}  // namespace shardtensor::internal
