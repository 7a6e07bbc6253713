#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardtensor/nn/value.h"

namespace shardtensor::internal {
class Registration;
}  // namespace shardtensor::internal

namespace shardtensor::nn {

class Module;

struct NamedTensor {
  /// The name starts with those of the enclosing modules, as in "encoder.0.weight".
  std::string name;
  ShardTensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

/// A `StateDict` shares storage with the module or optimiser that it describes.
using StateDict = std::map<std::string, ShardTensor>;

struct LoadOptions {
  /// This says whether a name that only one side has is an error.
  bool strict = true;
};

/// Refers to a module that it does not own, wherever that is moved to.
class ModuleRef {
 public:
  ModuleRef() = default;
  explicit ModuleRef(Module& module);

  bool defined() const { return place_ != nullptr; }
  /// Throws in the name of `operation` if the module has been destroyed.
  Module& get(const char* operation) const;

 private:
  std::shared_ptr<Module*> place_;
};

/// A `Module` is a function with parameters, buffers and child modules. Every rank of the world
/// builds the same one and makes the same calls, even where its tensors are on other ranks.
///
/// A subclass registers its parts in its constructor, and overrides `forward` or `call`. It updates
/// its tensors in place. If it assigns another tensor to the handle of one, then calling it or
/// asking for its state throws.
class Module {
 public:
  Module();
  Module(Module&& other) noexcept;
  Module& operator=(Module&& other) noexcept;
  virtual ~Module();

  ShardTensor operator()(const ShardTensor& x) { return (*this)({.positional = {x}}).tensor(); }
  Value operator()(const Arguments& arguments);

  // These return the tensors of this module and those below it, in the order registered. A shared
  // tensor is listed once.
  NamedTensors parameters() const;
  NamedTensors buffers() const;

  /// Returns the modules directly below this one.
  const std::vector<std::pair<std::string, std::shared_ptr<Module>>>& children() const;

  /// Sets the mode of this module and those below it. They start in training mode.
  void train(bool is_training = true);
  void eval() { train(false); }
  bool is_training() const { return is_training_; }

  /// Makes the parameters' gradients undefined.
  void zero_grad() const;

  /// Returns the parameters and buffers, under every name that they have.
  StateDict state_dict() const;
  /// Copies values in from any mesh and layout. Collective. If a name, shape or dtype does not fit,
  /// it throws before it changes anything.
  void load_state_dict(const StateDict& state, const LoadOptions& options = {}) const;

 protected:
  /// Override this for a module that maps one tensor to another.
  virtual ShardTensor forward(const ShardTensor& x);
  /// Override this for any other module. By default it passes its one positional argument to
  /// `forward`.
  virtual Value call(const Arguments& arguments);

  // Each function below returns what it has registered, for the subclass to keep. It throws if the
  // name is empty, has a dot, or is taken in this module.

  /// The result is `value` if that is a leaf, which ties it to its other uses. Otherwise it is a
  /// copy, made into a leaf.
  ShardTensor register_parameter(const std::string& name, const ShardTensor& value);
  /// Registers state that gets no gradient.
  ShardTensor register_buffer(const std::string& name, const ShardTensor& value);
  template <std::derived_from<Module> T>
  T& register_module(const std::string& name, std::shared_ptr<T> child) {
    T* module = child.get();
    add_child(name, std::move(child));
    return *module;
  }
  template <std::derived_from<Module> T>
  T& register_module(const std::string& name, T child) {
    return register_module(name, std::make_shared<T>(std::move(child)));
  }

 private:
  friend class DataParallel;
  friend class ModuleRef;
  friend class internal::Registration;

  using Registrations = std::vector<internal::Registration>;

  void for_each_registration(void (internal::Registration::*method)());
  void add_child(const std::string& name, std::shared_ptr<Module> child);
  void check_new_name(const char* operation, const std::string& name) const;
  void collect(Registrations Module::* kind, const std::string& prefix, NamedTensors& found) const;
  NamedTensors distinct(Registrations Module::* kind) const;

  Registrations parameters_;
  Registrations buffers_;
  /// This is the module that this one wraps, if any. It is the first child, with no name.
  ModuleRef wrapped_;
  /// This tracks the module's address, for every `ModuleRef` to it. It is null until there is one.
  std::shared_ptr<Module*> place_;
  mutable std::vector<std::pair<std::string, std::shared_ptr<Module>>> children_;
  bool is_training_ = true;
};

/// Returns `x` on another mesh. It keeps its placements and cuts if the meshes have the same shape,
/// and is otherwise replicated. On its own mesh the result is `x` itself. Collective over both
/// meshes, and gradients flow back.
ShardTensor to_mesh(const ShardTensor& x, const DeviceMesh& mesh);

}  // namespace shardtensor::nn
