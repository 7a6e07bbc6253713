#include "shardtensor/core/graph.h"

#include <algorithm>
#include <atomic>
#include <tuple>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/unsummed_gradients.h"
#include "shardtensor/core/view.h"

namespace shardtensor {

namespace internal {
namespace {

std::atomic<uint64_t> nodes_made = 0;
std::atomic<uint64_t> tangent_levels_made = 0;

// A write through a view changes its base, so the base says whether a view has a derivative.
const ShardTensor& root_of(const ShardTensor& tensor) {
  const std::shared_ptr<const ViewOf>& view_of = tensor.shared_state()->view_of;
  return view_of != nullptr ? view_of->base : tensor;
}

const GradEdge& root_edge(const ShardTensor& tensor) {
  return root_of(tensor).shared_state()->grad_edge;
}

std::shared_ptr<Saved> save(const ShardTensor& tensor) {
  if (SavedTensorHooks* hooks = thread_context.saved_tensor_hooks) return hooks->save(tensor);
  auto saved = std::make_shared<Saved>();
  saved->keep(tensor);
  return saved;
}

void save_for_backward(Node& node, Inputs inputs, Inputs outputs) {
  const Primitive& primitive = *node.primitive;
  const WantedInputs wanted = {node.inputs};
  const auto keep = [&](size_t place, const ShardTensor& tensor) {
    if (!tensor.defined()) return;
    node.saved.resize(inputs.size() + outputs.size());
    node.saved[place] = save(tensor);
  };
  for (int input = 0; input < std::ssize(inputs); ++input) {
    if (primitive.saves_input(input, wanted)) keep(input, inputs[input]);
  }
  const size_t first = primitive.saves_outputs(wanted) ? 0 : node.outputs.size();
  for (size_t output = first; output < outputs.size(); ++output)
    keep(inputs.size() + output, outputs[output]);
}

// Outer levels come first, since the tangents of an inner one are differentiated by them.
void compute_tangents(const std::shared_ptr<const Primitive>& primitive, Inputs inputs,
                      std::span<const GradEdge> edges, Inputs outputs,
                      const std::shared_ptr<Node>& node, TangentLevel* level) {
  if (level == nullptr) return;
  compute_tangents(primitive, inputs, edges, outputs, node, level->outer);
  Tensors given;
  for (const GradEdge& edge : edges) given.push_back(tangent_of(edge, *level));
  if (std::ranges::none_of(given, &ShardTensor::defined)) return;

  const ScopedValue outer_levels(thread_context.tangent_level, level->outer);
  Tensors tangents = primitive->jvp({primitive, inputs, outputs, given});
  for (int output = 0; output < std::ssize(node->outputs); ++output) {
    ShardTensor& tangent = tangents[output];
    const Node::Output& value = node->outputs[output];
    if (!tangent.defined() || !is_inexact(value.dtype)) continue;
    if (tangent.shape() != value.spec.shape() || tangent.dtype() != value.dtype)
      tangent = copy_as(tangent, without_partial(value.spec), value.dtype);
    set_tangent({node, output}, *level, std::move(tangent));
  }
}

}  // namespace

uint64_t nodes_made_so_far() { return nodes_made; }

TangentLevel::TangentLevel()
    : id(++tangent_levels_made), outer(thread_context.tangent_level), nodes_before(nodes_made) {}

TangentLevel::~TangentLevel() {
  for (const std::weak_ptr<Node>& holder : holders) {
    const std::shared_ptr<Node> node = holder.lock();
    if (node == nullptr) continue;
    for (Node::Output& output : node->outputs)
      std::erase_if(output.tangents, [&](const Node::Tangent& held) { return held.level == id; });
  }
}

Node::Node(const char* operation_name, std::span<const ShardTensor> results)
    : name(operation_name), serial(++nodes_made) {
  // An output that is left out keeps its place, as one of a dtype that has no derivative.
  const ShardTensor& any = *std::ranges::find_if(results, &ShardTensor::defined);
  for (const ShardTensor& result : results) {
    outputs.push_back(result.defined() ? Output{result.spec(), result.dtype()}
                                       : Output{any.spec(), DType::kBool});
  }
}

// Only the outermost destructor frees nodes, so that a long chain does not recurse.
Node::~Node() {
  if (primitive == nullptr) return;
  using Links = std::tuple<std::vector<GradEdge>, std::vector<std::shared_ptr<Saved>>,
                           std::shared_ptr<const Primitive>>;
  thread_local std::vector<Links>* to_free = nullptr;
  std::vector<Links> own;
  const bool is_outermost = to_free == nullptr;
  if (is_outermost) to_free = &own;
  to_free->emplace_back(std::move(inputs), std::move(saved), std::move(primitive));
  if (!is_outermost) return;
  while (!own.empty()) {
    const Links last = std::move(own.back());
    own.pop_back();
  }
  to_free = nullptr;
}

bool needs_gradient(std::span<const ShardTensor> inputs) {
  return thread_context.is_recording && std::ranges::any_of(inputs, [](const ShardTensor& input) {
           return input.defined() && root_edge(input).needs_gradient();
         });
}

bool has_tangent(std::span<const ShardTensor> inputs) {
  for (const TangentLevel* level = thread_context.tangent_level; level != nullptr;
       level = level->outer) {
    for (const ShardTensor& input : inputs) {
      if (input.defined() && tangent_of(root_edge(input), *level).defined()) return true;
    }
  }
  return false;
}

bool is_leaf(const ShardTensor& tensor) {
  const std::shared_ptr<Node>& node = tensor.shared_state()->grad_edge.node;
  return node != nullptr && node->is_leaf();
}

void refuse_hidden_tangent(const char* name, const ShardTensor& tensor) {
  const ThreadContext& context = thread_context;
  const TensorState& root = *root_of(tensor).shared_state();
  const std::shared_ptr<const TensorState> base = root.unfollowed_base.lock();
  const auto refuse_earlier_view = [&](const TangentLevel& level) {
    if (base == nullptr || root.unfollowed_since > level.nodes_before ||
        !tangent_of(base->grad_edge, level).defined())
      return;
    fail_argument(
        "%s: %s is a view that was made under no_grad before jvp began, so it lacks the tangent "
        "that has been written to its base since; take the view inside the function of jvp",
        name, to_string(tensor));
  };
  for (const TangentLevel* level = context.tangent_level; level != nullptr; level = level->outer)
    refuse_earlier_view(*level);
  if (!context.is_recording) return;
  for (const TangentLevel* level = context.level_around_local_map; level != nullptr;
       level = level->outer) {
    refuse_earlier_view(*level);
    if (!tangent_of(root.grad_edge, *level).defined()) continue;
    fail_argument(
        "%s: %s has a tangent, but the function of a local_map has captured it; pass it as an "
        "input of local_map, or capture its detach()",
        name, to_string(tensor));
  }
}

void refuse_gradient(const char* name, const ShardTensor& tensor) {
  refuse_hidden_tangent(name, tensor);
  if (!is_differentiated(tensor)) return;
  fail_argument(
      "%s: %s needs a gradient, which this call cannot give; use operators or local_map, or pass "
      "its detach()",
      name, to_string(tensor));
}

void require_writable(const char* name, const ShardTensor& target,
                      std::span<const ShardTensor> sources) {
  if (!is_leaf(root_of(target))) return;
  if (!thread_context.is_recording && !has_tangent(target) && !has_tangent(sources)) return;
  fail_argument(
      "%s: %s is a leaf that needs a gradient, or a view of one; write to it under no_grad, or to "
      "a clone()",
      name, to_string(target));
}

GradEdge grad_edge_of(const ShardTensor& tensor) {
  if (!tensor.defined()) return {};
  const TensorState& state = *tensor.shared_state();
  if (state.view_of == nullptr) return state.grad_edge;
  const GradEdge& of_base = root_edge(tensor);
  if (of_base.node == nullptr) return {};
  const bool is_current = state.grad_edge.node != nullptr &&
                          state.base_serial == of_base.node->serial &&
                          (state.grad_edge.needs_gradient() || !needs_gradient(tensor));
  if (!is_current) record_view_of_base(tensor);
  return state.grad_edge;
}

void record(const std::shared_ptr<const Primitive>& primitive, Inputs inputs, Inputs outputs,
            const LazyEvaluator* evaluator) {
  const bool is_write = primitive->effect() == Primitive::Effect::kWrite;
  // A write through a view gives its base a new value, made from the old one.
  const Inputs results = is_write ? Inputs(&root_of(inputs.back()), 1)
                                  : outputs.first(outputs.size() - primitive->residual_count());
  const auto has_derivative = [](const ShardTensor& x) {
    return x.defined() && is_inexact(x.dtype());
  };
  if (std::ranges::none_of(results, has_derivative)) return;

  std::vector<GradEdge> edges;
  edges.reserve(inputs.size());
  for (const ShardTensor& input : inputs.first(inputs.size() - (is_write ? 1 : 0)))
    edges.push_back(grad_edge_of(input));
  if (is_write) {
    const bool is_view = inputs.back().shared_state()->view_of != nullptr;
    edges.push_back(is_view ? root_edge(inputs.back()) : GradEdge());
  }

  const auto node = std::make_shared<Node>(operation(), results);
  node->needs_gradient = needs_gradient(inputs);
  for (int output = 0; output < std::ssize(results); ++output) {
    if (has_derivative(results[output]) && primitive->output_depends_on_inputs(output, inputs))
      results[output].shared_state()->grad_edge = {node, output};
  }
  if (node->needs_gradient) {
    node->primitive = primitive;
    if (evaluator != nullptr) node->compiled_call = evaluator->call();
    node->inputs.swap(edges);
    save_for_backward(*node, inputs, outputs);
  }
  compute_tangents(primitive, inputs, node->needs_gradient ? node->inputs : edges,
                   is_write ? results : outputs, node, thread_context.tangent_level);
}

ShardTensor tangent_of(const GradEdge& edge, const TangentLevel& level) {
  if (edge.node == nullptr) return {};
  const std::vector<Node::Tangent>& tangents = edge.node->outputs[edge.output].tangents;
  const auto found = std::ranges::find(tangents, level.id, &Node::Tangent::level);
  return found != tangents.end() ? found->value : ShardTensor();
}

void set_tangent(const GradEdge& edge, TangentLevel& level, ShardTensor tangent) {
  if (tangent.requires_grad()) level.holders.push_back(edge.node);
  edge.node->outputs[edge.output].tangents.push_back({level.id, std::move(tangent)});
}

ShardTensor attached(const ShardTensor& tensor, GradEdge edge) {
  auto state = std::make_shared<TensorState>(tensor.state("detach"));
  state->grad_edge = std::move(edge);
  state->gradient_slot = nullptr;
  state->view_of = nullptr;
  state->is_view_under_no_grad = false;
  state->unfollowed_base.reset();
  state->ungrouped_events = nullptr;
  state->gathered_by = nullptr;
  return ShardTensor(std::move(state));
}

void note_leaving_graph(const ShardTensor& tensor) {
  const ThreadContext& context = thread_context;
  if (context.has_left_graph != nullptr && context.operator_call == nullptr &&
      is_differentiated(tensor))
    *context.has_left_graph = true;
}

}  // namespace internal

no_grad::no_grad()
    : was_recording_(std::exchange(internal::thread_context.is_recording, false)),
      tangent_level_(std::exchange(internal::thread_context.tangent_level, nullptr)) {
  const internal::ThreadContext& context = internal::thread_context;
  if (context.has_left_graph != nullptr && context.operator_call == nullptr)
    *context.has_left_graph = true;
}

no_grad::~no_grad() {
  internal::thread_context.is_recording = was_recording_;
  internal::thread_context.tangent_level = tangent_level_;
}

bool ShardTensor::requires_grad() const {
  state("requires_grad");
  return internal::root_edge(*this).needs_gradient();
}

ShardTensor ShardTensor::set_requires_grad(bool wanted) const {
  using namespace internal;
  constexpr const char* kOperation = "set_requires_grad";
  const TensorState& self = state(kOperation);
  if (wanted == requires_grad()) return *this;
  if (wanted && !is_inexact(dtype())) {
    fail_argument("%s: %s has no gradient; convert it to a floating-point or complex dtype",
                  kOperation, to_string(*this));
  }
  if (!wanted && !is_leaf(*this)) {
    fail_argument("%s: %s was computed from tensors that need gradients; use detach()", kOperation,
                  to_string(*this));
  }
  // A leaf is a variable of its own, whatever it was copied from.
  if (wanted) self.storage().clear_copy_mark();
  auto node = std::make_shared<Node>("backward", std::span(this, 1));
  if (has_tangent(*this)) {
    const OperatorCall call(kOperation, *this);
    const GradEdge before = grad_edge_of(*this);
    node->outputs[0].tangents = before.node->outputs[before.output].tangents;
  }
  self.gradient_slot =
      wanted ? std::make_shared<GradientSlot>(GradientSlot{spec(), dtype()}) : nullptr;
  node->slot = self.gradient_slot;
  node->needs_gradient = wanted;
  self.view_of = nullptr;
  self.grad_edge = {wanted || !node->outputs[0].tangents.empty() ? std::move(node) : nullptr};
  return *this;
}

ShardTensor ShardTensor::grad() const {
  const std::shared_ptr<internal::GradientSlot>& slot = state("grad").gradient_slot;
  if (requires_grad() && !internal::is_leaf(*this)) {
    internal::fail_argument(
        "grad: %s was computed from other tensors, and only leaves keep gradients; use a detach() "
        "of it with set_requires_grad(true), or the function shardtensor::grad",
        to_string(*this));
  }
  if (slot == nullptr) return {};
  internal::synchronize_gradient(*slot);
  return slot->gradient;
}

void ShardTensor::clear_grad() const {
  if (const std::shared_ptr<internal::GradientSlot>& slot = state("clear_grad").gradient_slot) {
    slot->gradient = {};
    slot->unsummed.clear();
  }
}

ShardTensor ShardTensor::detach() const {
  internal::note_leaving_graph(*this);
  return internal::detached(*this);
}

}  // namespace shardtensor
