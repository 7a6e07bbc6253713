#include "shardtensor/nn/parallel/parameter_shards.h"

#include <algorithm>
#include <utility>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/mesh/mesh_call.h"
#include "shardtensor/nn/parallel/parameter_layouts.h"
#include "shardtensor/planner/routes/parameter_plans.h"

namespace shardtensor::internal {

bool is_gathered_along(const ShardTensor& parameter, int axis) {
  const std::vector<Placement>& placements = parameter.placements();
  return axis < std::ssize(placements) && placements[axis].is_shard() &&
         std::ranges::count(placements, placements[axis]) == 1 && !has_tangent(parameter);
}

GradEdge leaf_of_gathered(const ShardTensor& parameter, int axis) {
  if (!parameter.requires_grad()) return {};
  auto node = std::make_shared<Node>("backward", std::span(&parameter, 1));
  node->outputs[0].spec = replicated_along(parameter.spec(), axis);
  node->needs_gradient = true;
  node->slot = grad_edge_of(parameter).node->slot;
  return {std::move(node)};
}

ParameterGather::ParameterGather(const char* name, std::vector<ShardTensor> shards, int axis)
    : name_(name), shards_(std::move(shards)) {
  versions_.reserve(shards_.size());
  copies_.reserve(shards_.size());
  for (const ShardTensor& shard : shards_) {
    versions_.push_back(shard.state(name).storage().version());
    copies_.push_back(with_lineage(
        allocate(name, replicated_along(shard.spec(), axis), shard.dtype()), lineage_of(shard)));
  }
  for (const ShardTensor& shard : shards_) {
    if (shard.mesh().is_member() && std::ranges::count(meshes_, shard.mesh()) == 0)
      start_on(shard.mesh(), axis);
  }
}

ParameterGather::~ParameterGather() {
  if (!pending_.empty()) error_from([this] { wait(); });
}

void ParameterGather::start_on(const DeviceMesh& mesh, int axis) {
  const MeshState& state = mesh.state();
  const MeshCall call(state, name_, mesh);
  Signature signature = {.operation = name_};
  Hash lineage;
  std::vector<const Layout*> layouts;
  std::vector<Region> arrays;
  for (size_t index = 0; index < shards_.size(); ++index) {
    const TensorState& shard = *shards_[index].shared_state();
    if (shard.spec.mesh() != mesh) continue;
    layouts.push_back(&shard.layout());
    signature.specs.add(shard.layout().fingerprint());
    lineage.add(shard.lineage.value());
    arrays.push_back(shard.local.region());
    arrays.push_back(copies_[index].local().region());
  }
  const LineageScope scope(&state, lineage.value());
  pending_.emplace_back(*state.members, signature,
                        plan_parameter_gather(layouts, axis, *state.coordinate), arrays);
  meshes_.push_back(mesh);
}

bool ParameterGather::is_current() const {
  return std::ranges::equal(shards_, versions_, {}, [](const ShardTensor& shard) {
    return shard.shared_state()->storage().version();
  });
}

const std::vector<ShardTensor>& ParameterGather::wait() {
  std::list<PendingPlan> plans = std::exchange(pending_, {});
  auto mesh = meshes_.begin();
  for (PendingPlan& plan : plans) {
    const TracedCall call(mesh->world(), name_, *mesh);
    plan.wait();
    ++mesh;
  }
  return copies_;
}

std::vector<ParameterOverride> gathered_along(const char* name, const nn::NamedTensors& parameters,
                                              int axis) {
  std::vector<ShardTensor> shards;
  for (const nn::NamedTensor& parameter : parameters) {
    if (is_gathered_along(parameter.tensor, axis)) shards.push_back(parameter.tensor);
  }
  ParameterGather gather(name, shards, axis);
  const std::vector<ShardTensor>& copies = gather.wait();
  std::vector<ParameterOverride> all;
  all.reserve(shards.size());
  for (size_t index = 0; index < shards.size(); ++index)
    all.push_back({shards[index], attached(copies[index], leaf_of_gathered(shards[index], axis))});
  return all;
}

}  // namespace shardtensor::internal
