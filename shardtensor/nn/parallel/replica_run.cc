#include "shardtensor/nn/parallel/replica_run.h"

#include <algorithm>

#include "shardtensor/autograd/recompute_context.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/parallel/replica_group.h"
#include "shardtensor/nn/value_tree.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kRunning = "DataParallel";

std::shared_ptr<ReplicaGroup> replica_group_for(const ReplicaGrid& grid, int replica, int size) {
  auto replica_group = std::make_shared<ReplicaGroup>(ReplicaGroup{{}, {}, replica, Generator()});
  replica_group->generator.set_state(Generator::of(grid.meshes[0].world()).state());
  for (const DeviceMesh& mesh : grid.meshes) {
    std::vector<int> ranks = mesh.ranks();
    replica_group->own.push_back(mesh_of_ranks(mesh, {ranks[replica]}));
    ranks.resize(size);
    replica_group->together.push_back(mesh_of_ranks(mesh, ranks));
  }
  return replica_group;
}

int column_among(const std::vector<DeviceMesh>& meshes, const ShardTensor& x) {
  const auto found = std::ranges::find(meshes, x.mesh());
  if (found != meshes.end()) return static_cast<int>(found - meshes.begin());
  fail_argument(
      "%s: %s is not on the devices of this replica; compute from the module's own inputs, "
      "parameters and buffers",
      kRunning, to_string(x));
}

ShardTensor copied_to(const DeviceMesh& mesh, const nn::Value& tensor) {
  if (tensor.kind() != nn::Value::Kind::kPlain || !tensor.plain().defined())
    fail_argument("%s: a ready batch has a ShardTensor, or an undefined Tensor; give it Tensors",
                  kRunning);
  ShardTensor x =
      allocate(kRunning, replicated_spec(mesh, tensor.plain().shape()), tensor.plain().dtype());
  if (mesh.is_member()) x.local().copy_from(tensor.plain());
  return x;
}

template <typename Range>
nn::List list_of(const Range& numbers) {
  return nn::List(numbers.begin(), numbers.end());
}

std::vector<int64_t> numbers_in(const nn::Value& list) {
  std::vector<int64_t> numbers;
  for (const nn::Value& entry : list.list()) numbers.push_back(entry.number<int64_t>());
  return numbers;
}

}  // namespace

std::string ReplicaRun::Report::encoded() const {
  nn::List described;
  for (const auto& [column, dtype, needs_gradient, shape] : outputs)
    described.emplace_back(
        nn::List{column, static_cast<int>(dtype), needs_gradient, list_of(shape)});
  return encode(nn::List{structure, described, list_of(written), shared_draws, own_draws});
}

ReplicaRun::Report ReplicaRun::Report::decoded(std::string_view bytes) {
  const nn::Value all = decode(bytes, [] { return nn::Value(); });
  Report report = {
      all[0].text(), {}, numbers_in(all[2]), all[3].number<uint64_t>(), all[4].number<uint64_t>()};
  for (const nn::Value& output : all[1].list()) {
    report.outputs.push_back({output[0].number<int>(), static_cast<DType>(output[1].number<int>()),
                              output[2].number<bool>(), numbers_in(output[3])});
  }
  return report;
}

ReplicaRun::ReplicaRun(nn::Module& module, const ReplicaGrid& grid,
                       const std::vector<ParameterOverride>& whole, const nn::Batch& batch,
                       int replica, int replica_group_size) {
  const size_t parameters = module.parameters().size();
  const std::shared_ptr<ReplicaGroup> replica_group =
      replica_group_for(grid, replica, replica_group_size);
  std::vector<ParameterOverride> overrides;
  std::vector<uint64_t> versions;
  for (const auto& [original, replicated] : whole) {
    const ShardTensor own =
        wrap(replicated_spec(replica_group->own[column_among(grid.meshes, replicated)],
                             replicated.shape()),
             overrides.size() < parameters ? replicated.local() : replicated.local().clone());
    own_tensors.push_back(own);
    replica_group->tensors.push_back(&own.local().storage());
    leaves.push_back(grad_edge_of(own.set_requires_grad(needs_gradient(replicated))));
    versions.push_back(own.local().storage().version());
    overrides.push_back({original, own});
  }

  // Draws that the replicas do not make together differ between them.
  RandomState& random = *grid.meshes[0].world().state().random_state();
  const RandomState before = random;
  const ScopedValue apart(random, {Hash().add(before.seed).add(before.calls).add(replica).value()});
  const RecomputeContext in_replica_group = [replica_group](absl::FunctionRef<void()> fn) {
    const ScopedValue<const ReplicaGroup*> current(thread_context.replica_group,
                                                   replica_group.get());
    fn();
  };
  const auto here = [&](const nn::Value& tensor) {
    return copied_to(replica_group->own[0], tensor);
  };
  nn::Value returned;
  run_in_contexts({&in_replica_group, 1}, [&] {
    returned = call_with(overrides, module, map_tensors(batch.inputs, here));
  });
  report.shared_draws = replica_group->generator.state().calls - before.calls;
  report.own_draws = random.calls;

  const auto taken = [&](const nn::Value& tensor) {
    const ShardTensor x = tensor.kind() == nn::Value::Kind::kPlain ? here(tensor) : tensor.tensor();
    outputs.push_back(x);
    report.outputs.push_back(
        {column_among(replica_group->own, x), x.dtype(), needs_gradient(x), x.shape()});
    return x;
  };
  report.structure =
      encode(map_tensors(nn::List{returned, map_tensors(batch.targets, here)}, taken));
  for (int64_t index = 0; index < std::ssize(whole); ++index) {
    if (own_tensors[index].local().storage().version() == versions[index]) continue;
    if (index < static_cast<int64_t>(parameters))
      fail_argument(
          "%s: the module wrote to the parameter \"%s\" for a ready batch; do that between calls",
          kRunning, module.parameters()[index].name);
    report.written.push_back(index);
  }
}

}  // namespace shardtensor::internal
