#include "shardtensor/nn/module.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/load_state.h"
#include "shardtensor/nn/parallel/layer_gatherer.h"
#include "shardtensor/nn/parallel/parameter_layouts.h"
#include "shardtensor/nn/registration.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::nn {

using namespace internal;

ModuleRef::ModuleRef(Module& module) {
  if (module.place_ == nullptr) module.place_ = std::make_shared<Module*>(&module);
  place_ = module.place_;
}

Module& ModuleRef::get(const char* operation) const {
  if (!defined() || *place_ == nullptr) {
    fail_argument(
        "%s: its module has been destroyed or replaced; keep the module for as long as you use "
        "this, which does not own it",
        operation);
  }
  return **place_;
}

Module::Module() = default;

Module::Module(Module&& other) noexcept { *this = std::move(other); }

Module& Module::operator=(Module&& other) noexcept {
  if (this == &other) return *this;
  if (place_ != nullptr) *place_ = nullptr;
  parameters_ = std::move(other.parameters_);
  buffers_ = std::move(other.buffers_);
  wrapped_ = std::move(other.wrapped_);
  place_ = std::move(other.place_);
  children_ = std::move(other.children_);
  is_training_ = other.is_training_;
  if (place_ != nullptr) *place_ = this;
  for_each_registration(&Registration::note_move);
  return *this;
}

Module::~Module() {
  if (place_ != nullptr) *place_ = nullptr;
}

Value Module::operator()(const Arguments& arguments) {
  for_each_registration(&Registration::begin_call);
  LayerGatherer* gatherer = thread_context.layer_gatherer;
  Value outputs = gatherer != nullptr ? gatherer->call_layer(*this, [&] { return call(arguments); })
                                      : call(arguments);
  for_each_registration(&Registration::end_call);
  return outputs;
}

void Module::for_each_registration(void (Registration::*method)()) {
  for (Registrations* kind : {&parameters_, &buffers_}) {
    for (Registration& registered : *kind) (registered.*method)();
  }
}

const std::vector<std::pair<std::string, std::shared_ptr<Module>>>& Module::children() const {
  if (wrapped_.defined())
    children_[0].second = {std::shared_ptr<Module>(), &wrapped_.get("DataParallel")};
  return children_;
}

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
  const auto is_taken = [&](const Registrations& tensors) {
    return std::ranges::count(tensors, name, &Registration::name) != 0;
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
  const bool is_leaf = internal::is_leaf(value);
  if (!is_leaf && value.requires_grad()) {
    fail_argument(
        "%s: \"%s\" is computed from another parameter; to tie them, register that one, and take "
        "the view in forward",
        kOperation, name);
  }
  const bool is_tied = is_leaf && state.ungrouped_events != nullptr;
  if (!thread_context.shards_new_parameters || is_tied || state.halo != nullptr ||
      value.mesh().size() == 1) {
    return parameters_.emplace_back(name, is_leaf ? value : clone(value).set_requires_grad(), value)
        .hand_out();
  }
  const ShardTensor spread =
      redistribute_as(kOperation, detached(value), spec_for_new_parameter(value.spec()))
          .set_requires_grad();
  if (is_leaf) replace_for_good({name, value}, spread);
  Registration& registered = parameters_.emplace_back(name, is_leaf ? value : spread, value);
  std::vector<int>& axes = registered.provisional_axes();
  axes.resize(spread.placements().size());
  std::iota(axes.begin(), axes.end(), 0);
  return registered.hand_out();
}

ShardTensor Module::register_buffer(const std::string& name, const ShardTensor& value) {
  check_new_name("register_buffer", name);
  const TensorState& state = value.state("register_buffer");
  const bool needs_copy =
      state.view_of != nullptr || value.requires_grad() || state.storage().refuses_writes();
  return buffers_.emplace_back(name, needs_copy ? clone(value.detach()) : value, value).hand_out();
}

void Module::add_child(const std::string& name, std::shared_ptr<Module> child) {
  check_new_name("register_module", name);
  if (child == nullptr) fail_argument("register_module: \"%s\" is null; pass a module", name);
  children_.emplace_back(name, std::move(child));
}

void Module::collect(Registrations Module::* kind, const std::string& prefix,
                     NamedTensors& found) const {
  for (const Registration& registered : this->*kind) {
    registered.check(prefix);
    found.push_back({prefix + registered.name(), registered.tensor()});
  }
  for (const auto& [name, child] : children())
    child->collect(kind, name.empty() ? prefix : prefix + name + ".", found);
}

NamedTensors Module::distinct(Registrations Module::* kind) const {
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
  for (const auto& [name, child] : children()) child->train(is_training);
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
      ShardSpec(mesh, x.shape(), without_partial(x.spec()).placements(), x.spec().cuts()));
}

}  // namespace shardtensor::nn
