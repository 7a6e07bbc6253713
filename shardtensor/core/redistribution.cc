#include "shardtensor/core/redistribution.h"

#include <algorithm>
#include <utility>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/nccl/nccl_group.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/core/bound_redistribution.h"
#include "shardtensor/core/mismatch.h"
#include "shardtensor/core/native_move.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"

namespace shardtensor::internal {
namespace {

void copy_locally(const P2POps& ops) {
  Assignments assignments;
  for (size_t i = 0; i < ops.receives.size(); ++i) {
    assignments.assign(ops.receives[i].region, ops.sends[i].region);
  }
  assignments.finish();
}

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

// Both ends are on the device of the group that carries it.
void execute(const Redistribution& move, ShardView source, ShardView target) {
  const MeshState& mesh = move.mesh;
  const BoundRedistribution& bound = RedistributionCache::of(mesh).bind(mesh, source, target);
  if (bound.starts_as_identity) {
    const auto partial = std::ranges::find_if(target.layout.placements(), &Placement::is_partial);
    fill(target.local.region(), identity(partial->op(), target.local.dtype()));
  }
  if (!bound.communicates) return copy_locally(bound.transfer_round);

  Signature signature = {
      .operation = move.operation,
      .dtype = move.dtype,
      .reduction = bound.reduction,
      .root = move.root,
      .specs = Fingerprint(source.layout.fingerprint()).add(target.layout.fingerprint())};
  std::unique_ptr<ProcessGroup> of_both;
  ProcessGroup* group = move.is_through_host ? mesh.cpu_members() : mesh.members.get();
  if (!move.is_among_members) {
    for (const MeshState* end : {&mesh, move.other_mesh}) {
      if (end != nullptr && end->members != nullptr) end->members->note(signature);
    }
    if (mesh.nccl_context != nullptr && !move.is_through_host) {
      of_both = gpus_of_both(mesh, source.layout, target.layout);
    }
    group = of_both != nullptr ? of_both.get() : mesh.world_group.get();
    signature.is_among_some = of_both == nullptr;
  } else if (run_as_native_collective(*group, signature, source, target)) {
    return;
  }
  group->exchange(signature, bound.transfer_round);
  if (bound.has_all_gather_round) group->exchange(signature, bound.all_gather_round);
}

void execute_through_host(const Redistribution& move, ShardView source, ShardView target) {
  const int rank = move.mesh.world.rank();
  const auto is_on_gpu = [&](ShardView end) {
    return end.layout.topology().coordinate_of(rank) && !end.local.device().is_cpu();
  };
  const Tensor from = is_on_gpu(source) ? source.local.to(Device::cpu()) : source.local;
  const Tensor to = is_on_gpu(target)
                        ? allocate_local(move.operation, move.partners(), target.local.shape(),
                                         target.local.dtype(), Device::cpu())
                        : target.local;
  execute(move, {source.layout, from}, {target.layout, to});
  if (is_on_gpu(target)) target.local.copy_from(to);
}

void execute_on_its_device(const Redistribution& move, ShardView source, ShardView target) {
  (move.is_through_host ? execute_through_host : execute)(move, source, target);
}

// Two terms are rounded only once in any dtype.
bool would_round_repeatedly(DType dtype, const Layout& source, const Layout& target) {
  if (!is_half(dtype) || pending_terms(source) <= std::max<int64_t>(pending_terms(target), 2))
    return false;
  const ReduceOp op = std::ranges::find_if(source.placements(), &Placement::is_partial)->op();
  return op == ReduceOp::kSum || op == ReduceOp::kProduct;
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
  execute_on_its_device(move, {source.layout, from}, {target.layout, to});
  if (to.defined()) cast(target.local.region(), to.region());
}

}  // namespace

int64_t pending_terms(const Layout& layout) {
  int64_t terms = 1;
  for (int axis = 0; axis < layout.topology().axes(); ++axis) {
    if (layout.placements()[axis].is_partial()) terms *= layout.topology().shape()[axis];
  }
  return terms;
}

void Redistribution::run(ShardView source, ShardView target) const {
  const int rank = mesh.world.rank();
  const bool is_member = is_among_members && mesh.coordinate.has_value();
  if (!is_member && !source.layout.topology().coordinate_of(rank) &&
      !target.layout.topology().coordinate_of(rank)) {
    return;
  }
  const bool widens = would_round_repeatedly(dtype, source.layout, target.layout);
  explaining_mismatch(
      mesh.world,
      [&] { (widens ? execute_as_floats : execute_on_its_device)(*this, source, target); },
      [&] {
        return absl::StrFormat("%s %s going from %s to %s", to_string(dtype),
                               to_string(source.layout.shape()), to_string(source.layout),
                               to_string(target.layout));
      });
}

}  // namespace shardtensor::internal
