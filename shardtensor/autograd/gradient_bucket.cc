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
  Route route = {pending.mesh(), {}, term.gradient.dtype()};
  for (int axis = 0; axis < route.mesh.shape().size(); ++axis) {
    const Placement placement = pending.placements()[axis];
    if (route.mesh.shape()[axis] == 1) continue;
    if (placement.is_partial() && placement != Partial()) return std::nullopt;
    const bool is_replicated = term.spec().placements()[axis].is_replicate();
    if (placement.is_partial()) {
      (is_replicated ? route.axes.shared : route.axes.scattered).push_back(axis);
    } else if (is_replicated) {
      route.axes.replicas.push_back(axis);
    }
  }
  if ((route.axes.shared.empty() && route.axes.scattered.empty()) ||
      !lies_within(without_partial(pending).layout(), term.spec().layout()))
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
  const BucketAxes& axes = route_.axes;
  const int rank = mesh.world.rank();
  std::vector<int64_t> lengths;
  int64_t own_length = 0;
  std::vector<Tensor> parts;
  for (const int receiver : axes.scattered.empty()
                                ? std::vector{rank}
                                : mesh.topology.section(axes.scattered, *mesh.coordinate).ranks()) {
    lengths.push_back(add_parts_for(receiver, parts));
    if (receiver == rank) own_length = lengths.back();
  }
  arrays_[kTerms] = packed(std::exchange(parts, {}));
  for (LeafTerm& term : terms_) term.gradient = {};
  const auto room_if = [&](const std::vector<int>& summed) {
    return Tensor::empty({summed.empty() ? 0 : own_length}, route_.dtype, mesh.device);
  };
  arrays_[kScatteredSums] = room_if(axes.scattered);
  arrays_[kSharedSums] = room_if(axes.shared);

  std::vector<CommPlan> stages = plan_gradient_sums(mesh.topology, axes, *mesh.coordinate, lengths);
  for (CommPlan& stage : stages) mesh.align_with_parallel_meshes(stage.participants);
  const LineageScope scope(&mesh, lineage_.value());
  pending_.emplace(*mesh.members,
                   Signature{.operation = kSumming, .dtype = route_.dtype, .specs = specs_}, stages,
                   std::array{arrays_[0].region(), arrays_[1].region(), arrays_[2].region()});
}

void GradientBucket::advance() {
  if (!pending_) return;
  {
    const TracedCall call(route_.mesh.world(), kSumming, route_.mesh);
    if (!pending_->advance()) return;
  }
  pending_.reset();
  unpack_sums();
}

void GradientBucket::unpack_sums() {
  const Tensor sums =
      std::exchange(arrays_, {})[route_.axes.shared.empty() ? kScatteredSums : kSharedSums];
  std::vector<Tensor> parts;
  for (LeafTerm& term : terms_) {
    term.gradient = with_lineage(allocate(kSumming, term.spec(), route_.dtype), term.lineage);
    parts.push_back(term.gradient.local());
  }
  if (sums.defined()) unpack(sums, parts);
}

}  // namespace shardtensor::internal
