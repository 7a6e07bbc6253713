#include "shardtensor/nn/parallel/parameter_shards.h"

#include <algorithm>

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/planner/routes/parameter_plans.h"

namespace shardtensor::internal {
namespace {

void gather_on_one_mesh(const char* name, std::span<const ParameterOverride> overrides, int axis) {
  const OperatorCall call(name, overrides[0].original);
  const MeshState& mesh = overrides[0].original.mesh().state();
  if (!mesh.coordinate) return;
  Signature signature = {.operation = name};
  Hash lineage;
  std::vector<const Layout*> layouts;
  std::vector<Region> arrays;
  for (const auto& [shard, whole] : overrides) {
    layouts.push_back(&shard.spec().layout());
    signature.specs.add(layouts.back()->fingerprint());
    lineage.add(lineage_of(shard));
    arrays.push_back(shard.local().region());
    arrays.push_back(whole.local().region());
  }
  const LineageScope scope(&mesh, lineage.value());
  execute(*mesh.members, signature, plan_parameter_gather(layouts, axis, *mesh.coordinate), arrays);
}

}  // namespace

ShardSpec sharded_along(const ShardSpec& spec, int axis) {
  const int64_t parts = spec.mesh().shape()[axis];
  const Shape& shape = spec.shape();
  std::vector<Placement> placements = spec.placements();
  int64_t least = shape.numel();
  for (int dim = 0; dim < shape.size() && least > 0; ++dim) {
    const int64_t largest_part = shape.numel() / shape[dim] * ceil_div(shape[dim], parts);
    if (largest_part >= least) continue;
    least = largest_part;
    placements[axis] = Shard(dim);
  }
  return ShardSpec(spec.mesh(), shape, placements, Cuts::balanced());
}

std::vector<ParameterOverride> gathered_along(const char* name, const nn::NamedTensors& parameters,
                                              int axis) {
  std::vector<ParameterOverride> all;
  for (const nn::NamedTensor& parameter : parameters) {
    const ShardTensor& shard = parameter.tensor;
    if (std::ranges::count_if(shard.placements(), &Placement::is_shard) != 1 ||
        axis >= std::ssize(shard.placements()) || !shard.placements()[axis].is_shard() ||
        has_tangent(shard))
      continue;
    all.push_back(
        {shard, allocate(name, replicated_spec(shard.mesh(), shard.shape()), shard.dtype())});
    all.back().substitute.shared_state()->lineage.reset(lineage_of(shard));
    // The copy is a leaf whose gradient goes straight to the shards.
    if (needs_gradient(shard))
      grad_edge_of(all.back().substitute.set_requires_grad()).node->slot =
          grad_edge_of(shard).node->slot;
  }
  for (auto first = all.begin(); first != all.end();) {
    const DeviceMesh mesh = first->original.mesh();
    const auto last = std::stable_partition(first, all.end(), [&](const ParameterOverride& next) {
      return next.original.mesh() == mesh;
    });
    gather_on_one_mesh(name, {first, last}, axis);
    first = last;
  }
  return all;
}

}  // namespace shardtensor::internal
