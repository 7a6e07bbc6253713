#include "shardtensor/nn/parallel/replica_group.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Gives a rank's part another spec, on another mesh. Its gradient is the part of one under
// `of_gradient`. It serves only ready batches, which have first derivatives alone.
class Relabel final : public Primitive {
 public:
  Relabel(ShardSpec spec, ShardSpec of_gradient)
      : spec_(std::move(spec)), of_gradient_(std::move(of_gradient)) {}

  uint64_t hash() const override { return hash_of("Relabel"); }
  Tensors evaluate(Inputs inputs) const override { return {wrap(spec_, inputs[0].local())}; }

  Tensors vjp(const BackwardContext& context) const override {
    if (context.is_differentiated) refuse_higher_derivatives_of_ready_batches();
    return {wrap(context.spec_of(0), reshard_if_needed(context.gradient(), of_gradient_).local())};
  }

 private:
  ShardSpec spec_;
  ShardSpec of_gradient_;
};

ShardTensor relabelled(const ShardTensor& x, const ShardSpec& spec, const ShardSpec& of_gradient) {
  const OperatorCall call("DataParallel", x);
  return dispatch(Relabel(spec, of_gradient), x);
}

const DeviceMesh& counterpart(const DeviceMesh& mesh, const std::vector<DeviceMesh>& among,
                              const std::vector<DeviceMesh>& others) {
  return others[std::ranges::find(among, mesh) - among.begin()];
}

}  // namespace

void refuse_higher_derivatives_of_ready_batches() {
  fail_argument(
      "DataParallel: a list of ready batches has no second or forward derivatives; pass one batch, "
      "or each rank's own through from_local");
}

const ReplicaGroup* ReplicaGroup::around(const ShardTensor& x) {
  const ReplicaGroup* replica_group = thread_context.replica_group;
  return replica_group != nullptr && std::ranges::count(replica_group->own, x.mesh()) != 0
             ? replica_group
             : nullptr;
}

ShardTensor ReplicaGroup::joined(const char* name, const ShardTensor& x,
                                 const ShardTensor& mark) const {
  const DeviceMesh& mesh = counterpart(x.mesh(), own, together);
  // Outside the mesh only this replica's length matters.
  std::vector<int64_t> lengths(mesh.size(), 2);
  lengths[replica] = x.shape()[0];
  if (mesh.is_member()) {
    const int64_t layer =
        mark.defined() ? std::ranges::find(tensors, &mark.local().storage()) - tensors.begin() : -1;
    const auto all =
        gather_values(*mesh.state().cpu_members(), name, std::array{x.shape()[0], layer});
    for (size_t other = 0; other < all.size(); ++other) {
      if (all[other][1] != all[0][1])
        fail_argument(
            "%s: replicas 0 and %d have reached different layers; let all batches go through the "
            "same ones",
            name, other);
      lengths[other] = all[other][0];
    }
  }
  int64_t total = 0;
  for (const int64_t length : lengths) total += length;
  std::vector<std::vector<int64_t>> cuts(x.ndim());
  cuts[0] = lengths;
  const ShardSpec spec(mesh, with_extent(x.shape(), 0, total), {Shard(0)}, cuts);
  return relabelled(x, spec, spec);
}

ShardTensor ReplicaGroup::own_rows(const ShardTensor& all, const ShardSpec& spec) const {
  const OperatorCall call("DataParallel", all);
  const ShardSpec part =
      replicated_spec(counterpart(all.mesh(), together, own),
                      with_extent(all.shape(), 0, spec.layout().piece_lengths(0)[replica]));
  return relabelled(reshard_if_needed(all, spec), part, part);
}

ShardTensor ReplicaGroup::shared(const ShardTensor& x) const {
  if (!x.defined()) return x;
  const DeviceMesh& mesh = counterpart(x.mesh(), own, together);
  return relabelled(x, replicated_spec(mesh, x.shape()), ShardSpec(mesh, x.shape(), {Partial()}));
}

}  // namespace shardtensor::internal
