#include "shardtensor/nn/parallel/parameter_shards.h"

#include <algorithm>

#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {
namespace {

void gather_on_one_mesh(const char* name, std::span<const ParameterOverride> overrides, int axis) {
  const OperatorCall call(name, overrides[0].original);
  const MeshState& mesh = overrides[0].original.mesh().state();
  if (!mesh.coordinate) return;
  const std::vector<int> peers = mesh.topology.section({axis}, *mesh.coordinate).ranks();
  Signature signature = {.operation = name};
  Hash lineage;
  P2POps ops;
  for (const auto& [shard, whole] : overrides) {
    signature.specs.add(shard.spec().layout().fingerprint());
    lineage.add(lineage_of(shard));
    for (const int peer : peers) {
      ops.sends.push_back({peer, shard.local().region()});
      ops.receives.push_back({peer, whole.local().region().subregion(shard.spec().box(peer))});
    }
  }
  const LineageScope scope(&mesh, lineage.value());
  mesh.members->exchange(signature, ops);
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
