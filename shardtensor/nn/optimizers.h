#pragma once

// These optimisers have PyTorch's meanings. A complex number counts as two real ones. State is cut
// as its parameter is, and is float32 for a 16-bit one.
//
// With `master_weights`, that state includes a float32 copy of each 16-bit parameter, in which
// steps add up that are too small to change the parameter. An element that the program has changed
// since the last step replaces its copy.

#include <array>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor {
namespace internal {
struct Update;

/// This ends the name of a parameter's master weights in an optimiser's state.
inline constexpr const char* kMasterWeightSuffix = ".master_weight";
}  // namespace internal

namespace nn {

class GradScaler;

class Optimizer {
 public:
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;
  virtual ~Optimizer();

  /// Updates each parameter that has a gradient, in one pass over its memory. It communicates
  /// only if a `backward` without `sync_gradients` has left terms to sum, and is then collective.
  void step() { step_with(1); }
  /// Makes the gradients undefined.
  void zero_grad() const;

  double learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate);

  /// Returns the "learning_rate", and for each parameter its "NAME.step", its moments and any
  /// "NAME.master_weight". Those tensors share the optimiser's storage, and the moments are zeros
  /// before the first step.
  StateDict state_dict();
  /// Works like `Module::load_state_dict`. Master weights that the state lacks start again from
  /// their parameters.
  void load_state_dict(const StateDict& state, const LoadOptions& options = {});

 protected:
  Optimizer(const char* name, const NamedTensors& parameters, double learning_rate,
            std::vector<const char*> moments, bool master_weights);

  /// Returns the update for a parameter's step number `step`, counted from 1.
  virtual internal::Update update_at(int64_t step) const = 0;

 private:
  friend class GradScaler;

  struct Slot {
    NamedTensor parameter;
    int64_t steps = 0;
    std::array<ShardTensor, 2> moments = {};
    ShardTensor master = {};
  };

  /// Makes the moments and the master weights, or moves them to where the parameter has gone.
  void prepare(Slot& slot) const;
  /// Takes a step as if the gradients were multiplied by a factor.
  void step_with(double gradient_factor);

  const char* name_;
  std::vector<const char*> moment_names_;
  std::vector<Slot> slots_;
  double learning_rate_ = 0;
  bool has_master_weights_;
};

struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool master_weights = true;
};

class Sgd final : public Optimizer {
 public:
  explicit Sgd(const NamedTensors& parameters, const SgdOptions& options = {});

 private:
  internal::Update update_at(int64_t step) const override;

  SgdOptions options_;
};

struct AdamOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// This times a parameter is added to its gradient.
  double weight_decay = 0;
  bool master_weights = true;
};

class Adam final : public Optimizer {
 public:
  explicit Adam(const NamedTensors& parameters, const AdamOptions& options = {});

 private:
  internal::Update update_at(int64_t step) const override;

  AdamOptions options_;
};

struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// A parameter shrinks by this times the learning rate.
  double weight_decay = 0.01;
  bool master_weights = true;
};

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const NamedTensors& parameters, const AdamWOptions& options = {});

 private:
  internal::Update update_at(int64_t step) const override;

  AdamOptions options_;
};

}  // namespace nn
}  // namespace shardtensor
