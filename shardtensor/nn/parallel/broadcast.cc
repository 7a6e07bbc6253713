#include "shardtensor/nn/parallel/broadcast.h"

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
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

std::vector<ShardTensor> summed_at_source(const BackwardContext& from, const DeviceMesh& mesh,
                                          int root) {
  const DeviceMesh source = mesh_of_some(mesh, {root});
  const std::vector<Placement> pending(mesh.shape().size(), Partial());
  std::vector<ShardTensor> terms;
  std::vector<ShardTensor> sums;
  for (const ShardTensor& gradient : from.gradients) {
    if (!gradient.defined()) continue;
    terms.push_back(aligned(gradient, ShardSpec(mesh, gradient.shape(), pending)));
    sums.push_back(
        allocate(operation(), replicated_spec(source, gradient.shape()), gradient.dtype()));
  }
  const Shape shape = {count_in(terms)};
  const ShardTensor flat = from_part(ShardSpec(mesh, shape, pending), terms[0].dtype(),
                                     [&] { return packed(parts_in(terms)); });
  const ShardTensor total = move_to(operation(), flat, replicated_spec(source, shape));
  if (source.is_member()) unpack(total.local(), parts_in(sums));
  std::vector<ShardTensor> gradients = from.gradients;
  auto next = sums.begin();
  for (int input = 0; input < std::ssize(gradients); ++input) {
    if (!gradients[input].defined()) continue;
    const ShardSpec spec = without_partial(from.spec_of(input));
    gradients[input] =
        spec.mesh() == source ? wrap(spec, next->local()) : move_to(operation(), *next, spec);
    ++next;
  }
  return gradients;
}

void record_broadcast(const char* name, const std::vector<ShardTensor>& copies, int root,
                      const std::vector<ShardTensor>& originals) {
  std::vector<ShardTensor> results;
  std::vector<ShardTensor> inputs;
  for (size_t index = 0; index < copies.size(); ++index) {
    if (!needs_gradient(originals[index])) continue;
    results.push_back(copies[index]);
    inputs.push_back(originals[index]);
  }
  record_all(name, results, inputs, {},
             [mesh = copies[0].mesh(), root](const BackwardContext& from) {
               return summed_at_source(from, mesh, root);
             });
}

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
  mesh.state().members->broadcast(signature, root, flat.region());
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
    std::vector<ShardTensor> targets;
    for (const size_t index : members) {
      originals.push_back(tensors[index].tensor);
      copies[index] = allocate(
          name, replicated_spec(grid.meshes[source.column], originals.back().shape()), dtype);
      targets.push_back(copies[index]);
    }
    broadcast_into(name, targets, source.rank, originals);
    record_broadcast(name, targets, source.rank, originals);
  }
  return copies;
}

}  // namespace shardtensor::internal
