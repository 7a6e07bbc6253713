#pragma once

// These optimisers have PyTorch's meanings. A complex number counts as two real ones. State is cut
// as its parameter is, and is float32 for a 16-bit one.

#include <array>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor {
namespace internal {
struct Update;
}  // namespace internal

namespace nn {

class Optimizer {
 public:
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;
  virtual ~Optimizer();

  /// Updates each parameter that has a gradient, in one pass over its memory. It does not
  /// communicate.
  void step();
  /// Makes the gradients undefined.
  void zero_grad() const;

  double learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate);

  /// Returns the "learning_rate", and for each parameter its "NAME.step" and its moments. The
  /// moments share the optimiser's storage, and are zeros before the first step.
  StateDict state_dict();
  /// Works like `Module::load_state_dict`.
  void load_state_dict(const StateDict& state, const LoadOptions& options = {});

 protected:
  Optimizer(const char* name, const NamedTensors& parameters, double learning_rate,
            std::vector<const char*> moments);

  /// Returns the update for a parameter's step number `step`, counted from 1.
  virtual internal::Update update_at(int64_t step) const = 0;

 private:
  struct Slot {
    NamedTensor parameter;
    int64_t steps = 0;
    std::array<ShardTensor, 2> moments = {};
  };

  /// Makes the moments, or moves them to where the parameter has gone.
  void prepare(Slot& slot) const;

  const char* name_;
  std::vector<const char*> moment_names_;
  std::vector<Slot> slots_;
  double learning_rate_ = 0;
};

struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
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
