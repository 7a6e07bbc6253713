// This file implements reverse mode: `backward` and `grad`.

#include "shardtensor/autograd/grad.h"

#include <algorithm>
#include <array>
#include <set>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor {

namespace internal {
namespace {

// Checks the arguments of a backward pass from `output`. An undefined `gradient` is 1.
Seed seed_for(const char* name, const ShardTensor& output, const ShardTensor& gradient,
              bool creates_graph) {
  if (!creates_graph) note_leaving_graph(output);
  const std::array operands = {output, gradient};
  const OperatorCall call(name, std::span(operands).first(gradient.defined() ? 2 : 1));
  if (!output.requires_grad()) {
    throw_invalid_argument(
        "the tensor was not computed from any that needs a gradient; call set_requires_grad on "
        "the inputs first, compute it outside no_grad, and if it is a gradient itself, make that "
        "with {.create_graph = true}");
  }
  if (!gradient.defined() && (output.shape().numel() != 1 || is_complex(output.dtype())))
    throw_invalid_argument("the tensor is not one real number, so pass its gradient");
  if (gradient.defined() && gradient.shape() != output.shape())
    throw_invalid_argument("the gradient has another shape than the tensor");
  const ScopedValue is_recording(thread_context.is_recording, true);
  return {grad_edge_of(output),
          gradient.defined()
              ? gradient
              : full(replicated_spec(output.mesh(), output.shape()), 1, output.dtype())};
}

// Returns whether `input` got its value too late for `output` to be computed from it. Its gradient
// would be 0, though the program may have used the same elements through another tensor. Two leaves
// are independent in any order.
bool is_too_new(const GradEdge& input, const GradEdge& output) {
  return input.node->serial > output.node->serial &&
         !(input.node->is_leaf() && output.node->is_leaf());
}

// This primitive makes a gradient that depends on nothing, so that its own gradients are 0 and not
// an error.
class ConstantGradient final : public Primitive {
 public:
  uint64_t hash() const override { return hash_of("ConstantGradient"); }
  Tensors evaluate(Inputs inputs) const override { return {detached(inputs[0])}; }
  Tensors vjp(const BackwardContext& /*context*/) const override { return {}; }
  Tensors jvp(const ForwardContext& context) const override { return {context.tangent()}; }
};

}  // namespace
}  // namespace internal

void ShardTensor::backward(const BackwardOptions& options) const {
  internal::run_backward({internal::seed_for("backward", *this, {}, options.create_graph)}, {},
                         options, /*accumulates_in_leaves=*/true);
}

void ShardTensor::backward(const ShardTensor& gradient, const BackwardOptions& options) const {
  gradient.state("backward");
  internal::run_backward({internal::seed_for("backward", *this, gradient, options.create_graph)},
                         {}, options, /*accumulates_in_leaves=*/true);
}

std::vector<ShardTensor> grad(const ShardTensor& output, const std::vector<ShardTensor>& inputs,
                              const GradOptions& options) {
  using namespace internal;
  const Seed seed = seed_for("grad", output, options.gradient, options.create_graph);
  // A function may return one of its arguments, which does not depend on the later ones.
  const bool is_an_input = std::ranges::any_of(inputs, [&](const ShardTensor& input) {
    return input.shared_state() == output.shared_state();
  });
  std::vector<GradEdge> targets;
  for (const ShardTensor& input : inputs) {
    const OperatorCall call("grad", input);
    if (!input.requires_grad()) {
      throw_invalid_argument(
          "input %d needs no gradient, so call its set_requires_grad() before computing from it",
          targets.size());
    }
    const ScopedValue is_recording(thread_context.is_recording, true);
    targets.push_back(grad_edge_of(input));
    if (!is_an_input && is_too_new(targets.back(), seed.edge)) {
      throw_invalid_argument(
          "input %d was made, marked or overwritten after the output was computed, or is a view of "
          "a tensor that was overwritten since; pass the very tensor that the output was computed "
          "from, and write only to a clone() of it",
          targets.size() - 1);
    }
  }
  const Tensors found = run_backward(
      {seed}, targets, {.retain_graph = options.retain_graph, .create_graph = options.create_graph},
      /*accumulates_in_leaves=*/false);

  const ScopedValue is_recording(thread_context.is_recording, options.create_graph);
  std::vector<ShardTensor> gradients;
  std::set<const TensorState*> returned;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const ShardTensor& input = inputs[index];
    const OperatorCall call("grad", input);
    ShardTensor gradient =
        found[index].defined() ? found[index] : zeros(without_partial(input.spec()), input.dtype());
    // An input that is listed twice gets two tensors.
    if (found[index].defined() && !returned.insert(gradient.shared_state().get()).second)
      gradient = copy_as(gradient, gradient.spec(), gradient.dtype());
    if (options.create_graph && !gradient.requires_grad())
      gradient = dispatch(ConstantGradient(), gradient.set_requires_grad());
    gradients.push_back(gradient);
  }
  return gradients;
}

}  // namespace shardtensor
