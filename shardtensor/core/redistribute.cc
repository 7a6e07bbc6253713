// This file holds the operator that moves a tensor to another spec, and the methods of ShardTensor
// that move data.

#include <utility>

#include "shardtensor/base/memory/pool.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/core/bound_redistribution.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/mesh/mesh_call.h"

namespace shardtensor {
namespace internal {
namespace {

// Each rank sees its own sub-mesh, but all have to plan the same move. So between meshes, parallel
// sub-meshes count as replicas.
Layout over_parent_topology(const ShardSpec& spec) {
  const MeshTopology& parent_topology = spec.mesh().state().parent_topology;
  std::vector<Placement> placements = spec.placements();
  if (std::ssize(placements) == parent_topology.axes()) return spec.layout();
  placements.resize(parent_topology.axes(), Replicate());
  return {"redistribute", parent_topology, spec.shape(), std::move(placements), spec.cuts()};
}

class Redistribute : public Primitive {
 public:
  Redistribute(ShardSpec spec, std::shared_ptr<const Halo> halo)
      : spec_(std::move(spec)), halo_(std::move(halo)) {}

  uint64_t hash() const override { return hash_of("Redistribute"); }

  Tensors evaluate(Inputs inputs) const override {
    const TensorState& source = *inputs[0].shared_state();
    const MeshState& mesh = source.mesh();
    const MeshState& other = spec_.mesh().state();
    const Redistribution move = {.operation = operation(),
                                 .mesh = mesh,
                                 .is_among_members = mesh.has_same_ranks(other),
                                 .dtype = source.local.dtype(),
                                 .other_mesh = &other,
                                 .is_through_host = mesh.nccl_context != other.nccl_context};
    Tensors results;
    results.push_back(allocate(move.operation, spec_, move.dtype, halo_, move.partners()));
    const Tensor& target = results[0].local();
    if (move.is_among_members) {
      move.run({source.layout(), source.local}, {spec_.layout(), target});
    } else {
      // The group that carries this move compares no lineages, and the result has none to go on.
      if (mesh.members != nullptr && mesh.members->size() > 1)
        barrier(mesh.members->on_cpu(), {.operation = move.operation, .is_metadata = true});
      move.run({over_parent_topology(source.spec), source.local},
               {over_parent_topology(spec_), target});
    }
    return results;
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    if (halo_ != nullptr) return refused(evaluator, "its result has a halo");
    return {evaluator.copy(inputs[0], spec_, inputs[0].dtype())};
  }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardSpec& spec = context.spec_of(0);
    // On its own mesh, a gradient may have any layout.
    if (spec.mesh() == spec_.mesh()) return {context.gradient()};
    return {redistribute_as(operation(), context.gradient(), without_partial(spec))};
  }

  Tensors jvp(const ForwardContext& context) const override {
    return {redistribute_as(operation(), context.tangent(), without_partial(spec_))};
  }

 protected:
  const ShardSpec& spec() const { return spec_; }

 private:
  ShardSpec spec_;
  std::shared_ptr<const Halo> halo_;
};

// This primitive sends nothing if the ranks have kept its result from an earlier call.
class RedistributeOnce final : public Redistribute {
 public:
  explicit RedistributeOnce(ShardSpec target) : Redistribute(std::move(target), nullptr) {}

  Tensors evaluate(Inputs inputs) const override {
    const TensorState& source = *inputs[0].shared_state();
    const auto move = [&] { return Redistribute::evaluate(inputs)[0].local(); };
    KeptCopies& copies = RedistributionCache::of(source.mesh()).kept_copies();
    return {wrap(spec(), copies.reuse_or_move(source, spec(), move))};
  }
};

ShardSpec with_placements(const ShardTensor& tensor, const std::vector<Placement>& placements) {
  const TensorState& state = *tensor.shared_state();
  return ShardSpec(tensor.mesh(), RedistributionCache::of(state.mesh())
                                      .with_placements(operation(), state.layout(), placements));
}

}  // namespace

ShardTensor redistribute_as(const char* operation, const ShardTensor& tensor, const ShardSpec& spec,
                            std::shared_ptr<const Halo> halo) {
  const OperatorCall call(operation, tensor);
  if (spec.shape() != tensor.shape()) {
    fail_argument("%s: a tensor of shape %s cannot take a spec of shape %s; make them equal",
                  operation, to_string(tensor.shape()), to_string(spec.shape()));
  }
  if (&spec.mesh().world().state() != &tensor.mesh().world().state()) {
    fail_argument("%s: %s and %s belong to different worlds; make both meshes from one World",
                  operation, to_string(tensor.mesh()), to_string(spec.mesh()));
  }
  return dispatch(Redistribute(spec, std::move(halo)), tensor);
}

ShardTensor redistribute_to_read(const ShardTensor& tensor, const ShardSpec& spec) {
  if (spec.shape() != tensor.shape() || !KeptCopies::is_worth_keeping(*tensor.shared_state(), spec))
    return redistribute_as(operation(), tensor, spec);
  const OperatorCall call(operation(), tensor);
  return dispatch(RedistributeOnce(spec), tensor);
}

}  // namespace internal

ShardTensor ShardTensor::redistribute(const std::vector<Placement>& placements) const {
  const internal::OperatorCall call("redistribute", *this);
  return dispatch(internal::Redistribute(internal::with_placements(*this, placements), nullptr),
                  *this);
}

ShardTensor ShardTensor::redistribute(const ShardSpec& spec) const {
  return internal::redistribute_as("redistribute", *this, spec);
}

Tensor ShardTensor::full_tensor() const {
  internal::note_leaving_graph(*this);
  const internal::OperatorCall call("full_tensor", *this);
  mesh().state().require_member(call.name());
  // As in `gather`, the result is one that a forked child can read.
  const internal::ScopedValue is_private(internal::thread_context.wants_private_memory, true);
  const no_grad guard;
  return redistribute(std::vector(placements().size(), Replicate())).local();
}

Tensor ShardTensor::gather(int dst) const {
  constexpr const char* kOperation = "gather";
  const internal::TensorState& self = state(kOperation);
  const internal::MeshState& home = self.mesh();
  const internal::MeshCall call(home, kOperation, *this);
  home.check_root(kOperation, "dst", dst);
  internal::note_leaving_graph(*this);
  const internal::LineageScope scope(&home, self.lineage.value());
  // A rank outside the mesh may have no GPU.
  const bool is_member = home.topology.coordinate_of(dst).has_value();
  const internal::Redistribution move = {.operation = kOperation,
                                         .mesh = home,
                                         .is_among_members = is_member,
                                         .dtype = dtype(),
                                         .root = dst,
                                         .is_through_host = !is_member};
  Tensor whole;
  if (home.world.rank() == dst) {
    // No other rank reads the result, and a forked child may want to.
    const internal::ScopedValue is_private(internal::thread_context.wants_private_memory, true);
    whole = internal::allocate_local(kOperation, move.partners(), shape(), dtype(),
                                     is_member ? home.device : Device::cpu());
  }
  move.run({self.layout(), self.local}, {internal::Layout::on_one_rank(dst, shape()), whole});
  return whole;
}

}  // namespace shardtensor
