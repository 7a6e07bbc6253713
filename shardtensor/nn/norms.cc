#include "shardtensor/nn/norms.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/parallel/replica_group.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/normalization.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

// The update is hidden from a checkpoint, as that of the running statistics is.
void count_batch(const ShardTensor& counter) {
  if (thread_context.saved_tensor_hooks != nullptr &&
      thread_context.saved_tensor_hooks->is_repeating())
    return;
  const ScopedValue<SavedTensorHooks*> no_hooks(thread_context.saved_tensor_hooks, nullptr);
  counter += 1;
}

void check_norm_layer(const char* name, const Shape& shape, DType dtype, double eps) {
  if (shape.empty() || std::ranges::min(shape) < 1 || kind_of(dtype) != Kind::kFloat ||
      !(eps >= 0)) {
    fail_argument(
        "%s: got the shape %s, the dtype %s and eps %g; give sizes of at least 1, a floating-point "
        "dtype, and 0 or more",
        name, to_string(shape), to_string(dtype), eps);
  }
}

}  // namespace

Norm::Norm(const char* name, const DeviceMesh& mesh, const Shape& shape,
           const NormLayerOptions& options)
    : eps_(options.eps) {
  check_norm_layer(name, shape, options.dtype, eps_);
  const ShardSpec spec = replicated_spec(mesh, shape);
  if (options.affine) register_affine(full(spec, 1, options.dtype), zeros(spec, options.dtype));
}

ShardTensor LayerNorm::forward(const ShardTensor& x) {
  return layer_norm(brought_here(x), shape_, {weight(), bias(), eps()});
}

RMSNorm::RMSNorm(const DeviceMesh& mesh, const Shape& shape, const RmsNormLayerOptions& options)
    : shape_(shape), eps_(options.eps) {
  check_norm_layer("RMSNorm", shape, options.dtype, eps_.value_or(0));
  if (options.affine) register_affine(ones(replicated_spec(mesh, shape), options.dtype), {});
}

ShardTensor RMSNorm::forward(const ShardTensor& x) {
  return rms_norm(brought_here(x), shape_, {weight(), eps_});
}

GroupNorm::GroupNorm(const DeviceMesh& mesh, int64_t groups, int64_t channels,
                     const NormLayerOptions& options)
    : Norm("GroupNorm", mesh, {channels}, options), groups_(groups) {
  if (groups < 1 || channels % groups != 0)
    fail_argument("GroupNorm: %d channels are not divisible by %d groups", channels, groups);
}

ShardTensor GroupNorm::forward(const ShardTensor& x) {
  return group_norm(brought_here(x), groups_, {weight(), bias(), eps()});
}

ShardTensor InstanceNorm::forward(const ShardTensor& x) {
  return instance_norm(brought_here(x), {weight(), bias(), eps()});
}

BatchNorm::BatchNorm(const DeviceMesh& mesh, int64_t channels, const BatchNormLayerOptions& options)
    : Norm("BatchNorm", mesh, {channels}, {options.affine, options.eps, options.dtype}),
      momentum_(options.momentum) {
  const ShardSpec spec = replicated_spec(mesh, {channels});
  running_mean_ = register_buffer("running_mean", zeros(spec, options.dtype));
  running_var_ = register_buffer("running_var", full(spec, 1, options.dtype));
  batches_ =
      register_buffer("num_batches_tracked", zeros(replicated_spec(mesh, {}), DType::kInt64));
}

ShardTensor BatchNorm::forward(const ShardTensor& x) {
  const ShardTensor input = to_mesh(x, running_mean_.mesh());
  if (x.ndim() >= 2 && x.shape()[1] != running_mean_.shape()[0])
    fail_argument("BatchNorm: got %s; pass %d channels in dimension 1", to_string(x),
                  running_mean_.shape()[0]);
  const ReplicaGroup* replica_group =
      is_training() && x.ndim() >= 2 ? ReplicaGroup::around(input) : nullptr;
  const auto normalised = [&](const ShardTensor& values) {
    const auto own = [&](const ShardTensor& state) {
      return replica_group != nullptr ? replica_group->shared(state) : state;
    };
    const auto running = [&](const ShardTensor& state) {
      const ScopedValue<SavedTensorHooks*> no_hooks(thread_context.saved_tensor_hooks, nullptr);
      return own(state);
    };
    const ShardTensor result =
        batch_norm(values, {own(weight()), own(bias()), eps(), running(running_mean_),
                            running(running_var_), is_training(), momentum_});
    if (is_training()) count_batch(batches_);
    return result;
  };
  if (replica_group == nullptr) return normalised(input);
  // Replicas may differ in every extent but the channels'.
  const ShardTensor channels_last = transpose(input, 1, -1);
  const ShardTensor all =
      replica_group->joined("BatchNorm", flatten(channels_last, 0, -2), running_mean_);
  return transpose(
      reshape(replica_group->own_rows(normalised(all), all.spec()), channels_last.shape()), 1, -1);
}

}  // namespace shardtensor::nn
