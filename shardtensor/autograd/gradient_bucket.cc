#include "shardtensor/autograd/gradient_bucket.h"

#include <algorithm>
#include <array>
#include <utility>

#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/mesh/mesh_call.h"
#include "shardtensor/planner/routes/parameter_plans.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/flat.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kSumming = "backward";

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

void GradientBucket::add(LeafTerm term) {
  bytes_ += term.spec().shape().numel() * item_size(route_.dtype);
  specs_.add(term.gradient.spec().layout().fingerprint()).add(term.spec().layout().fingerprint());
  lineage_.add(term.lineage);
  terms_.push_back(std::move(term));
}

int64_t GradientBucket::add_parts_for(int rank, std::vector<Tensor>& parts) const {
  int64_t elements = 0;
  for (const LeafTerm& term : terms_) {
    parts.push_back(term.gradient.local().slice(
        relative_to(term.spec().box(rank), term.gradient.local_box().offset)));
    elements += parts.back().numel();
  }
  return elements;
}

void GradientBucket::start() {
  const MeshState& mesh = route_.mesh.state();
  if (!mesh.coordinate) return unpack_sums();
  const MeshCall call(mesh, kSumming, terms_[0].gradient);
  const Participants participants =
      participants_along(mesh.topology, route_.axes, *mesh.coordinate);
  std::vector<int64_t> lengths;
  {
    std::vector<Tensor> parts;
    for (int position = 0; position < (route_.is_replicated ? 1 : participants.size()); ++position)
      lengths.push_back(add_parts_for(participants.rank_at(position), parts));
    outgoing_ = packed(parts);
  }
  for (LeafTerm& term : terms_) term.gradient = {};
  sums_ = Tensor::empty({lengths[route_.is_replicated ? 0 : participants.index]}, route_.dtype,
                        mesh.device);
  const LineageScope scope(&mesh, lineage_.value());
  pending_.emplace(
      *mesh.members, Signature{.operation = kSumming, .dtype = route_.dtype, .specs = specs_},
      plan_gradient_sums(participants, lengths), std::array{sums_.region(), outgoing_.region()});
}

void GradientBucket::advance() {
  if (!pending_) return;
  {
    const TracedCall call(route_.mesh.world(), kSumming, route_.mesh);
    if (!pending_->advance()) return;
  }
  pending_.reset();
  outgoing_ = {};
  unpack_sums();
}

void GradientBucket::unpack_sums() {
  std::vector<Tensor> parts;
  for (LeafTerm& term : terms_) {
    term.gradient = with_lineage(allocate(kSumming, term.spec(), route_.dtype), term.lineage);
    parts.push_back(term.gradient.local());
  }
  if (sums_.defined()) unpack(std::exchange(sums_, {}), parts);
}

}  // namespace shardtensor::internal
