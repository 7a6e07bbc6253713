#include "shardtensor/nn/parallel/broadcast.h"

#include <algorithm>

#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/tensor/flat.h"

namespace shardtensor::internal {
namespace {

struct BroadcastBucket {
  ReplicaGrid::Source source;
  DType dtype;
  std::vector<size_t> members = {};
  int64_t bytes = 0;
};

std::vector<Tensor> parts_in(std::span<const ShardTensor> tensors) {
  std::vector<Tensor> parts;
  parts.reserve(tensors.size());
  for (const ShardTensor& tensor : tensors) parts.push_back(tensor.local());
  return parts;
}

int64_t count_in(std::span<const ShardTensor> tensors) {
  int64_t count = 0;
  for (const ShardTensor& tensor : tensors) count += tensor.shape().numel();
  return count;
}

Tensors summed_at_source(const BackwardContext& context, const DeviceMesh& mesh, int root) {
  const DeviceMesh source = mesh_of_ranks(mesh, {root});
  const std::vector<Placement> pending(mesh.shape().size(), Partial());
  std::vector<ShardTensor> terms;
  std::vector<ShardTensor> sums;
  for (const ShardTensor& gradient : context.gradients) {
    if (!gradient.defined()) continue;
    terms.push_back(reshard_if_needed(gradient, ShardSpec(mesh, gradient.shape(), pending)));
    sums.push_back(
        allocate(operation(), replicated_spec(source, gradient.shape()), gradient.dtype()));
  }
  const Shape shape = {count_in(terms)};
  const ShardTensor flat = from_part(ShardSpec(mesh, shape, pending), terms[0].dtype(),
                                     [&] { return packed(parts_in(terms)); });
  const ShardTensor total = redistribute_as(operation(), flat, replicated_spec(source, shape));
  if (source.is_member()) unpack(total.local(), parts_in(sums));
  Tensors gradients(context.gradients.begin(), context.gradients.end());
  auto next = sums.begin();
  for (int input = 0; input < std::ssize(gradients); ++input) {
    if (!gradients[input].defined()) continue;
    const ShardSpec spec = without_partial(context.spec_of(input));
    gradients[input] = spec.mesh() == source ? wrap(spec, next->local())
                                             : redistribute_as(operation(), *next, spec);
    ++next;
  }
  return gradients;
}

// Copies tensors of one dtype from the rank `root` to all of a mesh, in one message.
class BroadcastTensors final : public Primitive {
 public:
  BroadcastTensors(DeviceMesh mesh, int root) : mesh_(std::move(mesh)), root_(root) {}

  uint64_t hash() const override { return hash_of("BroadcastTensors"); }
  bool output_depends_on_inputs(int output, Inputs inputs) const override {
    return is_differentiated(inputs[output]);
  }

  // The copies have the root's values, however the other ranks came by their own.
  bool passes_on_lineage() const override { return false; }

  Tensors evaluate(Inputs originals) const override {
    Tensors copies;
    for (const ShardTensor& x : originals)
      copies.push_back(allocate(operation(), replicated_spec(mesh_, x.shape()), x.dtype()));
    broadcast_into(operation(), copies, root_, originals);
    return copies;
  }

  Tensors vjp(const BackwardContext& context) const override {
    if (!context.is_differentiated)
      return run_gradient_kernels(context, [&] { return summed_at_source(context, mesh_, root_); });
    return context.for_each_wanted([&](int input) {
      const ShardTensor& gradient = context.gradients[input];
      if (!gradient.defined()) return gradient;
      return redistribute_as(operation(), gradient, without_partial(context.spec_of(input)));
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    Tensors tangents;
    for (const ShardTensor& x : context.tangents)
      tangents.push_back(
          x.defined() ? redistribute_as(operation(), x, replicated_spec(mesh_, x.shape())) : x);
    return tangents;
  }

 private:
  DeviceMesh mesh_;
  int root_;
};

}  // namespace

void broadcast_into(const char* name, std::span<const ShardTensor> targets, int root,
                    std::span<const ShardTensor> sources) {
  const OperatorCall call(name, targets[0]);
  const DeviceMesh& mesh = targets[0].mesh();
  if (!mesh.is_member()) return;
  Tensor flat = mesh.world().rank() == root
                    ? packed(parts_in(sources))
                    : allocate_local(name, mesh.state().members.get(), {count_in(targets)},
                                     targets[0].dtype(), mesh.device());
  if (flat.device() != mesh.device()) flat = flat.to(mesh.device());
  Signature signature = {.operation = name};
  for (const ShardTensor& target : targets)
    signature.specs.add(target.spec().layout().fingerprint());
  broadcast(*mesh.state().members, signature, root, flat.region());
  unpack(flat, parts_in(targets));
}

std::vector<ShardTensor> broadcast(const char* name, const ReplicaGrid& grid,
                                   const nn::NamedTensors& tensors, int64_t bucket_bytes) {
  std::vector<ShardTensor> copies(tensors.size());
  std::vector<BroadcastBucket> buckets;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const ShardTensor& tensor = tensors[index].tensor;
    const std::optional<ReplicaGrid::Source> source = grid.source_of(name, tensors[index]);
    if (!source) {
      copies[index] = clone(tensor);
      continue;
    }
    const int64_t bytes = tensor.shape().numel() * item_size(tensor.dtype());
    auto bucket = std::ranges::find_if(buckets, [&](const BroadcastBucket& open) {
      return open.source == *source && open.dtype == tensor.dtype() &&
             open.bytes + bytes <= bucket_bytes;
    });
    if (bucket == buckets.end()) bucket = buckets.insert(bucket, {*source, tensor.dtype()});
    bucket->members.push_back(index);
    bucket->bytes += bytes;
  }
  for (const auto& [source, dtype, members, bytes] : buckets) {
    std::vector<ShardTensor> originals;
    originals.reserve(members.size());
    for (const size_t index : members) originals.push_back(tensors[index].tensor);
    const DeviceMesh& mesh = grid.meshes[source.column];
    const OperatorCall call(name, replicated_spec(mesh, {}));
    const Tensors results = dispatch_all(BroadcastTensors(mesh, source.rank), originals);
    for (size_t place = 0; place < members.size(); ++place) copies[members[place]] = results[place];
  }
  return copies;
}

}  // namespace shardtensor::internal
