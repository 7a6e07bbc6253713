// This file implements forward mode. Each primitive computes its tangents as it runs; see `record`
// in core/graph.h.

#include <array>

#include "shardtensor/autograd/grad.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor {

namespace internal {
namespace {

// Copies a tensor with its ghost cells, if it has any.
class CopyWithHalo final : public Primitive {
 public:
  uint64_t hash() const override { return hash_of("CopyWithHalo"); }

  Tensors evaluate(Inputs inputs) const override {
    const TensorState& source = *inputs[0].shared_state();
    const ShardTensor copy = wrap(source.spec, inputs[0].local_with_halo().clone(), source.halo);
    const TensorState& state = *copy.shared_state();
    if (source.ghosts_filled_at == source.storage().version())
      state.ghosts_filled_at = state.storage().version();
    return {copy};
  }

  Tensors vjp(const BackwardContext& context) const override { return {context.gradient()}; }
  Tensors jvp(const ForwardContext& context) const override { return {context.tangent()}; }
};

// Returns a copy of `primal` that has `tangent` at `level`, which is not yet in force.
ShardTensor with_tangent(const ShardTensor& primal, const ShardTensor& tangent,
                         TangentLevel& level) {
  const std::array operands = {primal, tangent};
  const OperatorCall call("jvp", std::span(operands).first(tangent.defined() ? 2 : 1));
  if (tangent.defined() && !is_inexact(primal.dtype()))
    throw_invalid_argument("only a floating-point or complex primal can have a tangent");
  if (tangent.defined() &&
      (tangent.shape() != primal.shape() || !is_storable(tangent.dtype(), primal.dtype())))
    throw_invalid_argument("a tangent has to have its primal's shape, and be real if that is");
  ShardTensor copy = dispatch(CopyWithHalo(), primal);
  if (!tangent.defined()) return copy;
  GradEdge& edge = copy.shared_state()->grad_edge;
  if (edge.node == nullptr) edge = {std::make_shared<Node>(call.name(), std::span(&copy, 1))};
  set_tangent(edge, level, copy_as(tangent, without_partial(primal.spec()), primal.dtype()));
  return copy;
}

ShardTensor take_tangent(const ShardTensor& value, TangentLevel& level) {
  const OperatorCall call("jvp", value);
  const GradEdge edge = [&] {
    const ScopedValue in_level(thread_context.tangent_level, &level);
    refuse_hidden_tangent(call.name(), value);
    return grad_edge_of(value);
  }();
  level.holders.push_back(edge.node);
  const ShardTensor tangent = tangent_of(edge, level);
  const ShardSpec spec = without_partial(value.spec());
  if (!tangent.defined()) return zeros(spec, value.dtype());
  return copy_as(tangent, tangent.spec() == value.spec() ? value.spec() : spec, value.dtype());
}

}  // namespace
}  // namespace internal

JvpResult<std::vector<ShardTensor>> jvp(
    const std::function<std::vector<ShardTensor>(const std::vector<ShardTensor>&)>& fn,
    const std::vector<ShardTensor>& primals, const std::vector<ShardTensor>& tangents) {
  using namespace internal;
  if (!fn) fail_argument("jvp: the function is empty; pass one");
  if (primals.size() != tangents.size()) {
    fail_argument("jvp: got %d primals and %d tangents; pass one tangent for each primal",
                  primals.size(), tangents.size());
  }
  TangentLevel level;
  std::vector<ShardTensor> arguments;
  arguments.reserve(primals.size());
  for (size_t index = 0; index < primals.size(); ++index)
    arguments.push_back(with_tangent(primals[index], tangents[index], level));
  JvpResult<std::vector<ShardTensor>> result;
  {
    const ScopedValue in_level(thread_context.tangent_level, &level);
    result.value = fn(arguments);
  }
  for (const ShardTensor& value : result.value)
    result.tangent.push_back(take_tangent(value, level));
  return result;
}

JvpResult<ShardTensor> jvp(const TensorFunction& fn, const std::vector<ShardTensor>& primals,
                           const std::vector<ShardTensor>& tangents) {
  if (!fn) internal::fail_argument("jvp: the function is empty; pass one");
  const auto listed = [&](const std::vector<ShardTensor>& inputs) {
    return std::vector{fn(inputs)};
  };
  const JvpResult<std::vector<ShardTensor>> result = jvp(listed, primals, tangents);
  return {result.value[0], result.tangent[0]};
}

JvpResult<ShardTensor> jvp(const std::function<ShardTensor(const ShardTensor&)>& fn,
                           const ShardTensor& primal, const ShardTensor& tangent) {
  if (!fn) internal::fail_argument("jvp: the function is empty; pass one");
  return jvp([&](const std::vector<ShardTensor>& inputs) { return fn(inputs[0]); },
             std::vector{primal}, std::vector{tangent});
}

}  // namespace shardtensor
