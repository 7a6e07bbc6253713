#include "shardtensor/nn/module.h"

#include <algorithm>
#include <set>

#include "shardtensor/base/fail.h"
#include "shardtensor/core/draft.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/load_state.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::nn {

using namespace internal;

Module::~Module() = default;

ShardTensor Module::forward(const ShardTensor& /*x*/) {
  fail_argument("Module: this one has no function; override forward or call");
}

Value Module::call(const Arguments& arguments) {
  if (arguments.positional.size() != 1 || !arguments.named.empty()) {
    fail_argument(
        "Module: this one takes one tensor, and got %d positional and %d named arguments; override "
        "call to take others",
        arguments.positional.size(), arguments.named.size());
  }
  return forward(arguments[0].tensor());
}

void Module::check_new_name(const char* operation, const std::string& name) const {
  if (name.empty() || name.find('.') != std::string::npos)
    fail_argument("%s: the name \"%s\" is empty or has a dot; choose another", operation, name);
  const auto is_taken = [&](const NamedTensors& tensors) {
    return std::ranges::count(tensors, name, &NamedTensor::name) != 0;
  };
  if (is_taken(parameters_) || is_taken(buffers_) ||
      std::ranges::any_of(children_, [&](const auto& child) { return child.first == name; }))
    fail_argument("%s: the module has a \"%s\" already; choose another name", operation, name);
}

ShardTensor Module::register_parameter(const std::string& name, const ShardTensor& value) {
  constexpr const char* kOperation = "register_parameter";
  check_new_name(kOperation, name);
  const TensorState& state = value.state(kOperation);
  if (!is_inexact(value.dtype()) || has_partial(value.spec())) {
    fail_argument("%s: \"%s\" is %s, and has to be floating-point or complex, and not Partial",
                  kOperation, name, to_string(value));
  }
  const bool is_leaf = state.origin.node != nullptr && state.origin.node->is_leaf();
  if (!is_leaf && value.requires_grad()) {
    fail_argument(
        "%s: \"%s\" is computed from another parameter; to tie them, register that one, and take "
        "the view in forward",
        kOperation, name);
  }
  parameters_.push_back({name, is_leaf ? value : clone(value).set_requires_grad()});
  return parameters_.back().tensor;
}

ShardTensor Module::register_buffer(const std::string& name, const ShardTensor& value) {
  check_new_name("register_buffer", name);
  const bool is_a_view = value.state("register_buffer").view_of != nullptr;
  buffers_.push_back({name, is_a_view || value.requires_grad() ? clone(value.detach()) : value});
  return buffers_.back().tensor;
}

void Module::add_child(const std::string& name, std::shared_ptr<Module> child) {
  check_new_name("register_module", name);
  if (child == nullptr) fail_argument("register_module: \"%s\" is null; pass a module", name);
  children_.emplace_back(name, std::move(child));
}

void Module::collect(NamedTensors Module::* kind, const std::string& prefix,
                     NamedTensors& found) const {
  for (const auto& [name, tensor] : this->*kind) found.push_back({prefix + name, tensor});
  for (const auto& [name, child] : children_)
    child->collect(kind, name.empty() ? prefix : prefix + name + ".", found);
}

NamedTensors Module::distinct(NamedTensors Module::* kind) const {
  NamedTensors found;
  collect(kind, "", found);
  std::set<const TensorState*> seen;
  std::erase_if(found, [&](const NamedTensor& next) {
    return !seen.insert(&next.tensor.state("Module")).second;
  });
  return found;
}

NamedTensors Module::parameters() const { return distinct(&Module::parameters_); }

NamedTensors Module::buffers() const { return distinct(&Module::buffers_); }

void Module::train(bool is_training) {
  is_training_ = is_training;
  for (const auto& [name, child] : children_) child->train(is_training);
}

void Module::zero_grad() const {
  for (const NamedTensor& parameter : parameters()) parameter.tensor.clear_grad();
}

StateDict Module::state_dict() const {
  NamedTensors found;
  collect(&Module::parameters_, "", found);
  collect(&Module::buffers_, "", found);
  StateDict state;
  for (const auto& [name, tensor] : found) state[name] = tensor.detach();
  return state;
}

void Module::load_state_dict(const StateDict& state, const LoadOptions& options) const {
  load_state(state_dict(), state, options);
}

ShardTensor to_mesh(const ShardTensor& x, const DeviceMesh& mesh) {
  if (x.state("to_mesh").spec.mesh() == mesh) return x;
  if (x.mesh().shape() != mesh.shape()) return x.redistribute(replicated_spec(mesh, x.shape()));
  return x.redistribute(
      ShardSpec(mesh, x.shape(), settled(x.spec()).placements(), x.spec().cuts()));
}

}  // namespace shardtensor::nn
