#include "shardtensor/autograd/local_map.h"

#include <algorithm>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/halo.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor {

using namespace internal;

namespace {

// One input, and what `fn` gets of it.
struct LocalInput {
  ShardSpec spec;
  DType dtype;
  std::shared_ptr<const Halo> halo;  // Null unless the ghost cells are passed.
  std::shared_ptr<Node> leaf = {};   // Null unless it needs a gradient, on a member.

  // Replicas that did different work have terms of it.
  ShardTensor gradient(const ShardSpec& result) const {
    const ShardTensor found = leaf != nullptr ? std::exchange(leaf->gradient, {}) : ShardTensor();
    const ShardTensor own = wrap(spec,
                                 found.defined() ? found.local()
                                                 : Tensor::zeros(padded_shape(spec, halo.get()),
                                                                 dtype, spec.mesh().device()),
                                 halo);
    if (halo != nullptr) accumulate_halo(own);
    SpecBuilder builder(spec);
    for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
      if (builder.placements[axis].is_replicate() && !result.placements()[axis].is_replicate())
        builder.placements[axis] = Partial();
    }
    return wrap(builder.spec(), own.local());
  }
};

ShardTensor on_own_mesh(const DeviceMesh& mesh, const Tensor& part) {
  return wrap(replicated_spec(own_mesh(mesh), part.shape()), part);
}

void check_result_spec(const ShardSpec& spec, std::span<const ShardTensor> inputs) {
  if (spec.mesh() != inputs[0].mesh())
    throw_invalid_argument("the result's %s is on another mesh", to_string(spec));
  for (size_t axis = 0; axis < spec.placements().size(); ++axis) {
    const Placement placement = spec.placements()[axis];
    if (placement.is_partial() && placement != Partial() && needs_gradient(inputs))
      throw_invalid_argument("a result placed %s has no gradient", to_string(placement));
    if (placement.is_replicate() && std::ranges::any_of(inputs, [&](const ShardTensor& x) {
          return x.placements()[axis].is_shard();
        })) {
      throw_invalid_argument("axis %d shards an input, so the result cannot be placed %s", axis,
                             to_string(spec.placements()));
    }
  }
}

}  // namespace

ShardTensor local_map(const TensorFunction& fn, const Operands& inputs,
                      const LocalMapOptions& options) {
  const std::vector<ShardTensor> tensors = on_one_mesh("local_map", inputs);
  const OperatorCall call("local_map", tensors);
  if (!fn) throw_invalid_argument("the function is empty");
  const ShardSpec spec = options.spec ? *options.spec : without_partial(tensors[0].spec());
  const DType dtype = options.dtype.value_or(tensors[0].dtype());
  check_result_spec(spec, tensors);

  std::vector<LocalInput> pieces;
  std::vector<ShardTensor> parts;
  std::vector<ShardTensor> fields;
  for (const ShardTensor& tensor : tensors) {
    const ShardTensor value = aligned(tensor, without_partial(tensor.spec()));
    LocalInput& piece = pieces.emplace_back(LocalInput{
        value.spec(), value.dtype(), options.with_halo ? value.state(call.name()).halo : nullptr});
    if (piece.halo != nullptr) fields.push_back(value);
    if (!spec.mesh().is_member()) continue;
    parts.push_back(
        on_own_mesh(spec.mesh(), piece.halo != nullptr ? value.local_with_halo() : value.local()));
    piece.leaf = grad_edge_of(parts.back().set_requires_grad(needs_gradient(tensor))).node;
  }
  if (options.with_halo && fields.empty()) throw_invalid_argument("no input has a halo");
  exchange_halo(fields);

  GradEdge inner;
  const ShardTensor result = from_part(spec, dtype, [&] {
    ShardTensor returned;
    const ScopedValue is_inside(thread_context.is_in_local_map, true);
    run_programs_code(spec.mesh(), [&] { returned = fn(parts); });
    if (!returned.defined() || returned.mesh() != parts[0].mesh() ||
        returned.shape() != spec.local_box().shape || returned.dtype() != dtype) {
      spec.mesh().state().reject(
          {ErrorCode::kInvalidArgument,
           absl::StrFormat(
               "local_map: on rank %d the function returned %s, but its part of %s is %s %s on the "
               "mesh of its inputs; return that, or set the options spec and dtype",
               spec.mesh().world().rank(), to_string(returned), to_string(spec), to_string(dtype),
               to_string(spec.local_box().shape))});
    }
    inner = grad_edge_of(returned);
    return returned.local().clone();
  });

  // Saving an input makes every rank notice together if it is overwritten, or has to be recomputed.
  record_all(call.name(), {&result, 1}, tensors, tensors, [=](const BackwardContext& from) {
    const Tensor part = aligned(from.gradient(), without_partial(spec)).local();
    if (inner.node != nullptr) {
      run_programs_code(spec.mesh(), [&] {
        run_backward({{inner, on_own_mesh(spec.mesh(), part)}}, {from.retains_graph});
      });
    }
    std::vector<ShardTensor> gradients(pieces.size());
    for (int input = 0; input < std::ssize(pieces); ++input) {
      if (from.wants(input)) gradients[input] = pieces[input].gradient(spec);
    }
    return gradients;
  });
  return result;
}

}  // namespace shardtensor
