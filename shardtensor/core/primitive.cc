#include "shardtensor/core/primitive.h"

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/transform_history.h"
#include "shardtensor/core/view.h"
#include "shardtensor/fusion/fusion_log.h"

namespace shardtensor::internal {

namespace {

[[noreturn]] void fail_without_derivative(const char* kind) {
  fail_argument("%s: it has no %s derivative; pass it the detach() of its operands", operation(),
                kind);
}

[[gnu::noinline]] bool has_same_ranks(const TensorState& state, const MeshState& mesh) {
  return state.spec.mesh().ranks() == mesh.topology.ranks();
}

// Ranks outside a mesh may skip its operators, so a lineage does not pass to another mesh.
[[gnu::always_inline]] inline void set_lineages(Inputs results, const MeshState* mesh,
                                                uint64_t lineage) {
  for (const ShardTensor& result : results) {
    if (!result.defined()) continue;
    const TensorState& state = *result.shared_state();
    const bool is_same_mesh =
        mesh == nullptr || &state.mesh() == mesh || has_same_ranks(state, *mesh);
    state.lineage.reset(is_same_mesh ? lineage : 0);
    ++lineage;
  }
}

// Gives each result the history of the first operand that has one and is placed as the result is,
// or else of the first that has low modes.
[[gnu::noinline]] void pass_on_transforms(Inputs operands, Inputs results) {
  for (const ShardTensor& result : results) {
    if (!result.defined()) continue;
    const auto has_history = [&](const ShardTensor& x) {
      return x.defined() && x.shared_state()->transforms != nullptr && x.ndim() == result.ndim() &&
             x.mesh() == result.mesh();
    };
    auto source = std::ranges::find_if(operands, [&](const ShardTensor& x) {
      return has_history(x) && x.placements() == result.placements();
    });
    if (source == operands.end()) {
      source = std::ranges::find_if(operands, [&](const ShardTensor& x) {
        return has_history(x) && x.shared_state()->transforms->entries.back().gives_low_modes;
      });
    }
    result.shared_state()->transforms =
        source != operands.end() ? source->shared_state()->transforms : nullptr;
  }
}

// Returns the results of a primitive that has been deferred, or none.
[[gnu::noinline]] Tensors try_to_defer(const Primitive& primitive, Inputs inputs,
                                       LazyEvaluator& evaluator) {
  const bool writes = primitive.effect() == Primitive::Effect::kWrite;
  const char* reason = evaluator.begin_operator(operation(), inputs, writes);
  if (reason == nullptr) {
    Tensors results = primitive.defer(inputs, evaluator);
    if (!results.empty() && std::ranges::all_of(results, &ShardTensor::defined)) return results;
    reason = evaluator.graph().refusal();
  }
  FusionLog* log = thread_context.fusion_log;
  if (log != nullptr && primitive.effect() != Primitive::Effect::kView)
    log->note(&FusionLog::unfused,
              absl::StrFormat("not fused: %s, because %s", operation(), reason));
  return {};
}

}  // namespace

Tensors refused(LazyEvaluator& evaluator, const char* reason) {
  evaluator.graph().refuse(reason);
  return {};
}

Tensors Primitive::defer(Inputs /*inputs*/, LazyEvaluator& evaluator) const {
  return refused(evaluator, "it has a kernel of its own");
}

Tensors BackwardContext::for_each_wanted(absl::FunctionRef<ShardTensor(int input)> fn) const {
  Tensors results(wanted.size());
  for (int input = 0; input < std::ssize(wanted); ++input) {
    if (wants(input)) results[input] = fn(input);
  }
  return results;
}

Tensors ForwardContext::dispatch_on(Inputs others) const {
  return dispatch_primitive(*primitive, others, [&] { return primitive; });
}

Tensors Primitive::vjp(const BackwardContext& /*context*/) const {
  fail_without_derivative("reverse");
}

Tensors Primitive::jvp(const ForwardContext& /*context*/) const {
  fail_without_derivative("forward");
}

std::span<const View> Primitive::parts_taken() const { return {}; }

Tensors LinearPrimitive::jvp(const ForwardContext& context) const {
  Tensors tangents(context.tangents.begin(), context.tangents.end());
  for (size_t index = 0; index < tangents.size(); ++index) {
    const ShardTensor& input = context.inputs[index];
    if (!tangents[index].defined())
      tangents[index] = zeros(without_partial(input.spec()), input.dtype());
  }
  return context.dispatch_on(tangents);
}

Tensors dispatch_primitive(const Primitive& primitive, Inputs inputs,
                           absl::FunctionRef<std::shared_ptr<const Primitive>()> to_keep) {
  using enum Primitive::Effect;
  ThreadContext& context = thread_context;
  const Primitive::Effect effect = primitive.effect();
  const MeshState* mesh = nullptr;
  bool has_graph = false;
  bool has_transforms = false;
  // The temporaries inside another primitive need no lineage, since its own takes precedence.
  const bool has_lineage = context.lineage_group == nullptr || effect == kWrite;
  const bool passes_on_lineage = has_lineage && primitive.passes_on_lineage();
  const uint64_t hash = has_lineage ? primitive.hash() : 0;
  uint64_t combined = hash;
  for (const ShardTensor& input : inputs) {
    if (!input.defined()) continue;
    const TensorState& state = *input.shared_state();
    if (mesh == nullptr) mesh = &state.mesh();
    has_graph |= state.grad_edge.node != nullptr || state.view_of != nullptr;
    has_transforms |= state.transforms != nullptr;
    const bool is_read = effect != kWrite || &input != &inputs.back();
    if (is_read && passes_on_lineage) combined = combine_hashes(combined, state.lineage.value());
  }
  const Hash lineage = Hash().add(combined);

  LazyEvaluator* evaluator = context.evaluator;
  Tensors results = [&] {
    const LineageScope scope(mesh, lineage.value(), context);
    const ScopedValue is_recording(context.is_recording, false);
    const ScopedValue<TangentLevel*> tangent_level(context.tangent_level, nullptr);
    const ScopedValue<LazyEvaluator*> runs_at_once(context.evaluator, nullptr);
    if (evaluator != nullptr) {
      Tensors deferred = try_to_defer(primitive, inputs, *evaluator);
      if (!deferred.empty()) return deferred;
      evaluator = nullptr;
    }
    // A kernel may read its inputs from threads that must not flush.
    if (context.deferred_work != nullptr && effect != kView) {
      for (const ShardTensor& input : inputs) {
        if (input.defined()) input.shared_state()->complete();
      }
    }
    return primitive.evaluate(inputs);
  }();

  if (effect == kWrite) {
    inputs.back().shared_state()->lineage.note_write(lineage.value());
  } else if (has_lineage && effect == kView) {
    Lineage& of_view = results[0].shared_state()->lineage;
    of_view = inputs[0].shared_state()->lineage;
    of_view.narrow(hash, !primitive.parts_taken().empty());
  } else if (has_lineage) {
    set_lineages(results, mesh, lineage.value());
  }
  if (has_transforms)
    pass_on_transforms(inputs.first(inputs.size() - (effect == kWrite ? 1 : 0)), results);
  if (has_graph && is_differentiated(inputs)) record(to_keep(), inputs, results, evaluator);
  if (context.evaluator != nullptr) context.evaluator->end_operator();
  return results;
}

Tensors run_gradient_kernels(const BackwardContext& context, absl::FunctionRef<Tensors()> kernels) {
  const MeshState* mesh = nullptr;
  Hash lineage;
  for (const Inputs tensors : {context.gradients, context.inputs}) {
    for (const ShardTensor& tensor : tensors) {
      if (!tensor.defined()) continue;
      if (mesh == nullptr) mesh = &tensor.mesh().state();
      lineage.add(lineage_of(tensor));
    }
  }
  const LineageScope scope(mesh, lineage.value());
  Tensors gradients = kernels();
  set_lineages(gradients, mesh, lineage.value());
  return gradients;
}

}  // namespace shardtensor::internal
