#include "shardtensor/core/redistribution.h"

#include <algorithm>
#include <utility>

#include "shardtensor/base/memory/deferred_work.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/collectives/nccl/nccl_group.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/core/bound_redistribution.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"

namespace shardtensor::internal {
namespace {

// NCCL has no group of the whole world, some of which may have no GPU.
std::unique_ptr<ProcessGroup> gpus_of_both(const MeshState& mesh, const Layout& a,
                                           const Layout& b) {
  std::vector<int> ranks = a.topology().ranks();
  std::ranges::copy(b.topology().ranks(), std::back_inserter(ranks));
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return make_nccl_group(mesh.nccl_context,
                         mesh.nccl_context->cpu_group_of(ranks, mesh.world_group->timeout()));
}

// This class runs the plans of one redistribution, whose ends are on the device that carries it.
class RedistributionRun {
 public:
  RedistributionRun(const Redistribution& move, const Layout& source, const Layout& target)
      : move_(move), mesh_(move.mesh), source_(source), target_(target) {}

  void run(ShardView source, ShardView target, DType dtype) {
    const BoundRedistribution::Shards shards = {shard_of(source), shard_of(target)};
    BoundRedistribution& bound = RedistributionCache::of(mesh_).bind(
        mesh_, is_on_gpus() ? mesh_.nccl_context->network() : mesh_.world_group->network(),
        source.layout, target.layout, shards, dtype);
    if (const std::shared_ptr<const Layout> between = bound.intermediate) {
      Tensor local;
      if (const auto place = between->topology().coordinate_of(mesh_.world.rank())) {
        local = allocate_local(move_.operation, move_.partners(), between->box_at(*place).shape,
                               dtype, source.local.device());
      }
      run(source, {*between, local}, dtype);
      return run({*between, local}, target, dtype);
    }
    if (bound.starts_as_identity) {
      const auto partial = std::ranges::find_if(target.layout.placements(), &Placement::is_partial);
      fill(shards[RedistributionPlan::kTarget], identity(partial->op(), dtype));
    }
    if (bound.plan->is_local()) return execute_locally(*bound.plan, shards);

    Signature signature = {.operation = move_.operation,
                           .dtype = move_.dtype,
                           .reduction = bound.reduction,
                           .root = move_.root,
                           .specs = Fingerprint(source_.fingerprint()).add(target_.fingerprint())};
    execute(group_for(signature), signature, *bound.plan, shards, [&] {
      return absl::StrFormat("%s %s going from %s to %s", to_string(move_.dtype),
                             to_string(source_.shape()), to_string(source_), to_string(target_));
    });
  }

 private:
  bool is_on_gpus() const { return mesh_.nccl_context != nullptr && !move_.is_through_host; }

  static Region shard_of(ShardView end) {
    return end.local.defined() ? end.local.region() : Region();
  }

  // Returns the group that carries the move. If that is not the mesh's own, this notes the call in
  // the histories of the meshes at both ends.
  ProcessGroup& group_for(Signature& signature) {
    if (move_.is_among_members)
      return move_.is_through_host ? *mesh_.cpu_members() : *mesh_.members;
    run_deferred_exchanges();
    for (const MeshState* end : {&mesh_, move_.other_mesh}) {
      if (end != nullptr && end->members != nullptr) end->members->note(signature);
    }
    signature.is_among_some = !is_on_gpus();
    if (!is_on_gpus()) return *mesh_.world_group;
    if (gpus_of_both_ == nullptr) gpus_of_both_ = gpus_of_both(mesh_, source_, target_);
    return *gpus_of_both_;
  }

  const Redistribution& move_;
  const MeshState& mesh_;
  const Layout& source_;
  const Layout& target_;
  std::unique_ptr<ProcessGroup> gpus_of_both_;
};

void execute_through_host(const Redistribution& move, ShardView source, ShardView target,
                          DType dtype) {
  const int rank = move.mesh.world.rank();
  const auto is_on_gpu = [&](ShardView end) {
    return end.layout.topology().coordinate_of(rank) && !end.local.device().is_cpu();
  };
  const Tensor from = is_on_gpu(source) ? source.local.to(Device::cpu()) : source.local;
  const Tensor to = is_on_gpu(target)
                        ? allocate_local(move.operation, move.partners(), target.local.shape(),
                                         target.local.dtype(), Device::cpu())
                        : target.local;
  RedistributionRun(move, source.layout, target.layout)
      .run({source.layout, from}, {target.layout, to}, dtype);
  if (is_on_gpu(target)) target.local.copy_from(to);
}

void execute_on_its_device(const Redistribution& move, ShardView source, ShardView target,
                           DType dtype) {
  if (move.is_through_host) return execute_through_host(move, source, target, dtype);
  RedistributionRun(move, source.layout, target.layout).run(source, target, dtype);
}

void execute_as_floats(const Redistribution& move, ShardView source, ShardView target) {
  const auto room_for = [&](ShardView end) {
    if (!end.layout.topology().coordinate_of(move.mesh.world.rank())) return Tensor();
    return allocate_local(move.operation, move.partners(), end.local.shape(), DType::kFloat32,
                          end.local.device());
  };
  const Tensor from = room_for(source);
  const Tensor to = room_for(target);
  if (from.defined()) cast(from.region(), source.local.region());
  execute_on_its_device(move, {source.layout, from}, {target.layout, to}, DType::kFloat32);
  if (to.defined()) cast(target.local.region(), to.region());
}

}  // namespace

void Redistribution::run(ShardView source, ShardView target) const {
  const int rank = mesh.world.rank();
  const bool is_member = is_among_members && mesh.coordinate.has_value();
  if (!is_member && !source.layout.topology().coordinate_of(rank) &&
      !target.layout.topology().coordinate_of(rank)) {
    return;
  }
  if (carrying_dtype(dtype, source.layout, target.layout) != dtype)
    return execute_as_floats(*this, source, target);
  execute_on_its_device(*this, source, target, dtype);
}

}  // namespace shardtensor::internal
