#include "shardtensor/core/graph.h"

#include <algorithm>
#include <atomic>
#include <tuple>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr const char* kBackwardCall = "backward";

std::atomic<uint64_t> nodes_made = 0;

// A view has no node of its own, since its base may get a new one at any write.
const ShardTensor& root_of(const ShardTensor& tensor) {
  const std::shared_ptr<const ViewOf>& view_of = tensor.state(kBackwardCall).view_of;
  return view_of != nullptr ? view_of->base : tensor;
}

GradEdge& root_origin(const ShardTensor& tensor) {
  return root_of(tensor).state(kBackwardCall).origin;
}

std::shared_ptr<Saved> save(const ShardTensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if (SavedTensorHooks* hooks = SavedTensorHooks::current()) return hooks->save(tensor);
  auto saved = std::make_shared<Saved>();
  saved->keep(tensor);
  return saved;
}

}  // namespace

bool BackwardContext::wants(int input) const { return node.inputs[input].node != nullptr; }

const ShardSpec& BackwardContext::spec_of(int input) const {
  const GradEdge& origin = node.inputs[input];
  return origin.node->outputs[origin.output].spec;
}

Node::Node(const char* operation_name, std::span<const ShardTensor> results)
    : name(operation_name), serial(++nodes_made) {
  for (const ShardTensor& result : results) outputs.push_back({result.spec(), result.dtype()});
}

// Only the outermost destructor frees nodes, so that a long chain does not recurse.
Node::~Node() {
  using Links = std::tuple<std::vector<GradEdge>, std::vector<std::shared_ptr<Saved>>, BackwardFn>;
  thread_local std::vector<Links>* doomed = nullptr;
  std::vector<Links> own;
  const bool is_outermost = doomed == nullptr;
  if (is_outermost) doomed = &own;
  doomed->emplace_back(std::move(inputs), std::move(saved), std::move(adjoint));
  if (!is_outermost) return;
  while (!own.empty()) {
    const Links last = std::move(own.back());
    own.pop_back();
  }
  doomed = nullptr;
}

SavedTensorHooks*& SavedTensorHooks::current() {
  thread_local SavedTensorHooks* hooks = nullptr;
  return hooks;
}

bool& is_recording() {
  thread_local bool records = true;
  return records;
}

bool needs_gradient(std::span<const ShardTensor> inputs) {
  return std::ranges::any_of(
             inputs,
             [](const ShardTensor& input) { return input.defined() && input.requires_grad(); }) &&
         is_recording();
}

void refuse_gradient(const char* name, const ShardTensor& tensor) {
  if (!needs_gradient(tensor)) return;
  fail_argument(
      "%s: %s needs a gradient, which this call cannot give; use operators or local_map, or pass "
      "its detach()",
      name, to_string(tensor));
}

GradEdge grad_edge_of(const ShardTensor& tensor) {
  if (!tensor.defined()) return {};
  const GradEdge& origin = root_origin(tensor);
  const std::shared_ptr<const ViewOf>& view_of = tensor.state(kBackwardCall).view_of;
  if (origin.node == nullptr || view_of == nullptr) return origin;
  auto node = std::make_shared<Node>("a view", std::span(&tensor, 1));
  node->inputs = {origin};
  node->adjoint = [view = view_of->view](const BackwardContext& from) {
    return std::vector{gradient_of_base(from.spec_of(0), view, from.gradient())};
  };
  return {std::move(node)};
}

void record_all(const char* name, std::span<const ShardTensor> results,
                std::span<const ShardTensor> inputs, std::span<const ShardTensor> saved,
                BackwardFn adjoint) {
  if (!needs_gradient(inputs)) return;
  std::vector<GradEdge> origins;
  origins.reserve(inputs.size());
  for (const ShardTensor& input : inputs) origins.push_back(grad_edge_of(input));
  const auto node = std::make_shared<Node>(name, results);
  node->inputs = std::move(origins);
  node->adjoint = std::move(adjoint);
  for (const ShardTensor& tensor : saved) node->saved.push_back(save(tensor));
  for (int output = 0; output < std::ssize(results); ++output) {
    if (!is_inexact(results[output].dtype())) continue;
    const TensorState& state = results[output].state(name);
    state.origin = {node, output};
    state.view_of = nullptr;
  }
}

ShardTensor record(ShardTensor result, std::initializer_list<ShardTensor> inputs,
                   std::initializer_list<ShardTensor> saved,
                   std::function<ShardTensor(const BackwardContext&, int input)> adjoint) {
  if (!needs_gradient(inputs) || !is_inexact(result.dtype())) return result;
  record_all(operation(), {&result, 1}, inputs, saved,
             [adjoint = std::move(adjoint)](const BackwardContext& from) {
               std::vector<ShardTensor> gradients(from.node.inputs.size());
               for (int input = 0; input < std::ssize(gradients); ++input) {
                 if (from.wants(input)) gradients[input] = adjoint(from, input);
               }
               return gradients;
             });
  return result;
}

ShardTensor detached(const ShardTensor& tensor) {
  TensorState state = tensor.state("detach");
  state.origin = {};
  state.view_of = nullptr;
  state.is_view_under_no_grad = false;
  state.ungrouped_events = nullptr;
  state.gathered_by = nullptr;
  return ShardTensor(std::make_shared<TensorState>(std::move(state)));
}

void require_writable(const char* name, const ShardTensor& target) {
  if (!needs_gradient(target) || !root_origin(target).node->is_leaf()) return;
  fail_argument(
      "%s: %s is a leaf that needs a gradient, or a view of one; write to it under no_grad, or to "
      "a clone()",
      name, to_string(target));
}

void record_write(const char* name, const ShardTensor& target, const GradEdge& origin) {
  const ShardTensor& root = root_of(target);
  const std::shared_ptr<const ViewOf>& view_of = target.state(name).view_of;
  if (!is_recording() || !is_inexact(target.dtype()) ||
      (origin.node == nullptr && !root.requires_grad()))
    return;
  auto node = std::make_shared<Node>(name, std::span(&root, 1));
  node->inputs = {origin};
  if (view_of == nullptr) {
    node->adjoint = [](const BackwardContext& from) { return from.gradients; };
  } else {
    node->inputs.push_back(root_origin(root));
    node->adjoint = [view = view_of->view](const BackwardContext& from) {
      const ShardTensor& gradient = from.gradient();
      std::vector<ShardTensor> gradients = {apply_view(gradient, view), {}};
      if (from.wants(1)) {
        gradients[1] = copy_under(gradient, gradient.spec(), gradient.dtype());
        write(apply_view(gradients[1], view),
              zeros(replicated_spec(gradient.mesh(), {}), gradient.dtype()));
      }
      return gradients;
    };
  }
  root_origin(root) = {std::move(node)};
}

}  // namespace internal

no_grad::no_grad() : was_recording_(std::exchange(internal::is_recording(), false)) {}

no_grad::~no_grad() { internal::is_recording() = was_recording_; }

bool ShardTensor::requires_grad() const {
  state("requires_grad");
  return internal::root_origin(*this).node != nullptr;
}

ShardTensor ShardTensor::set_requires_grad(bool wanted) const {
  const internal::TensorState& self = state("set_requires_grad");
  if (wanted == requires_grad()) return *this;
  if (wanted && !internal::is_inexact(dtype())) {
    internal::fail_argument(
        "set_requires_grad: %s has no gradient; convert it to a floating-point or complex dtype",
        to_string(*this));
  }
  if (!wanted && (self.origin.node == nullptr || !self.origin.node->is_leaf())) {
    internal::fail_argument(
        "set_requires_grad: %s was computed from tensors that need gradients; use detach()",
        to_string(*this));
  }
  // A leaf is a variable of its own, whatever it was copied from.
  if (wanted) self.storage().clear_copy_mark();
  self.view_of = nullptr;
  self.origin = {wanted ? std::make_shared<internal::Node>("backward", std::span(this, 1))
                        : nullptr};
  return *this;
}

ShardTensor ShardTensor::grad() const {
  const std::shared_ptr<internal::Node>& node = state("grad").origin.node;
  if (requires_grad() && (node == nullptr || !node->is_leaf())) {
    internal::fail_argument(
        "grad: %s was computed from other tensors, and only leaves keep gradients; use a detach() "
        "of it with set_requires_grad(true)",
        to_string(*this));
  }
  return node != nullptr ? node->gradient : ShardTensor();
}

void ShardTensor::clear_grad() const {
  if (const std::shared_ptr<internal::Node>& node = state("clear_grad").origin.node)
    node->gradient = {};
}

ShardTensor ShardTensor::detach() const { return internal::detached(*this); }

}  // namespace shardtensor
