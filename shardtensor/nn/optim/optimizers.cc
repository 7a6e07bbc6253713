#include "shardtensor/nn/optimizers.h"

#include <array>
#include <cmath>
#include <set>

#include "shardtensor/core/factories.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/update.h"
#include "shardtensor/nn/load_state.h"
#include "shardtensor/nn/parallel/non_members.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

void check_option(const char* name, const char* option, double value, bool is_below_one = false) {
  if (value >= 0 && (is_below_one ? value < 1 : std::isfinite(value))) return;
  fail_argument("%s: %s is %g, and has to be 0 or more, and %s", name, option, value,
                is_below_one ? "below 1" : "finite");
}

AdamOptions checked_adam(const char* name, const AdamOptions& options) {
  check_option(name, "beta1", options.beta1, /*is_below_one=*/true);
  check_option(name, "beta2", options.beta2, /*is_below_one=*/true);
  check_option(name, "eps", options.eps);
  check_option(name, "weight_decay", options.weight_decay);
  return options;
}

Update adam_update(const AdamOptions& options, double rate, int64_t step, bool is_decoupled) {
  return {.rule = Update::Rule::kAdam,
          .rate = rate / (1 - std::pow(options.beta1, step)),
          .penalty = is_decoupled ? 0 : options.weight_decay,
          .shrinkage = is_decoupled ? 1 - rate * options.weight_decay : 1,
          .first = {options.beta1, 1 - options.beta1},
          .second = {options.beta2, 1 - options.beta2},
          .correction = 1 / std::sqrt(1 - std::pow(options.beta2, step)),
          .eps = options.eps};
}

// This primitive is one step of an optimizer. Its inputs are the gradient, two moments or fewer
// and any master weights, which it updates too, and the parameter twice: as what it reads, and as
// what it overwrites.
class UpdateParameter final : public Primitive {
 public:
  explicit UpdateParameter(const Update& update) : Primitive(Effect::kWrite), update_(update) {}

  uint64_t hash() const override {
    return hash_of("UpdateParameter", update_.rule, update_.rate, update_.penalty,
                   update_.shrinkage, update_.first.kept, update_.first.taken, update_.second.kept,
                   update_.eps, update_.gradient_factor);
  }

  Tensors evaluate(Inputs inputs) const override {
    const auto part_of = [](const ShardTensor& x) { return x.defined() ? x.local() : Tensor(); };
    const ShardTensor& parameter = inputs.back();
    for (const ShardTensor* written : {&parameter, &inputs[1], &inputs[2], &inputs[3]}) {
      if (written->defined()) written->shared_state()->storage().begin_write(operation());
    }
    apply_update(update_, parameter.local(), inputs[0].local(), part_of(inputs[1]),
                 part_of(inputs[2]), part_of(inputs[3]));
    return {parameter};
  }

 private:
  Update update_;
};

}  // namespace

Optimizer::Optimizer(const char* name, const NamedTensors& parameters, double learning_rate,
                     std::vector<const char*> moments, bool master_weights)
    : name_(name), moment_names_(std::move(moments)), has_master_weights_(master_weights) {
  set_learning_rate(learning_rate);
  if (parameters.empty())
    fail_argument("%s: got no parameters; pass a module's parameters()", name);
  std::set<const TensorState*> tensors;
  std::set<std::string> names;
  for (const NamedTensor& parameter : parameters) {
    const TensorState& state = parameter.tensor.state(name);
    const bool is_computed = parameter.tensor.requires_grad() && !is_leaf(parameter.tensor);
    if (is_computed || !is_inexact(parameter.tensor.dtype()) || has_partial(state.spec)) {
      fail_argument(
          "%s: \"%s\" is %s%s; pass floating-point or complex leaves that are not Partial", name,
          parameter.name, to_string(parameter.tensor),
          is_computed ? ", computed from other tensors" : "");
    }
    if (!tensors.insert(&state).second || !names.insert(parameter.name).second)
      fail_argument(
          "%s: \"%s\" repeats an earlier tensor or name; list each once, and give those of several "
          "modules different names",
          name, parameter.name);
    slots_.push_back({parameter});
  }
}

Optimizer::~Optimizer() = default;

void Optimizer::set_learning_rate(double rate) {
  check_option(name_, "the learning rate", rate);
  learning_rate_ = rate;
}

void Optimizer::prepare(Slot& slot) const {
  const ShardTensor& parameter = slot.parameter.tensor;
  const auto place = [&](ShardTensor& state) {
    if (!state.defined()) state = zeros(parameter.spec(), at_least_single(parameter.dtype()));
    if (state.spec() != parameter.spec()) state = redistribute_as(name_, state, parameter.spec());
  };
  for (size_t which = 0; which < moment_names_.size(); ++which) place(slot.moments[which]);
  // Master weights of 0 count as out of date, so the first step takes the parameter's values.
  if (has_master_weights_ && is_half(parameter.dtype())) place(slot.master);
}

void Optimizer::step_with(double gradient_factor) {
  for (Slot& slot : slots_) {
    const ShardTensor& parameter = slot.parameter.tensor;
    const ShardTensor gradient = parameter.grad();
    if (!gradient.defined()) continue;
    const OperatorCall call(name_, parameter);
    prepare(slot);
    const no_grad guard;
    Update update = update_at(++slot.steps);
    update.gradient_factor = gradient_factor;
    dispatch(UpdateParameter(update), std::array{gradient, slot.moments[0], slot.moments[1],
                                                 slot.master, parameter, parameter});
  }
}

void Optimizer::zero_grad() const {
  for (const Slot& slot : slots_) slot.parameter.tensor.clear_grad();
}

StateDict Optimizer::state_dict() {
  const auto number = [](const Slot& slot, const Scalar& value) {
    return full(replicated_spec(slot.parameter.tensor.mesh(), {}), value);
  };
  StateDict state = {{"learning_rate", number(slots_[0], learning_rate_)}};
  for (Slot& slot : slots_) {
    prepare(slot);
    state[slot.parameter.name + ".step"] = number(slot, slot.steps);
    for (size_t which = 0; which < moment_names_.size(); ++which)
      state[slot.parameter.name + "." + moment_names_[which]] = slot.moments[which];
    if (!slot.master.defined()) continue;
    // This changes no lineage, since one rank may ask for the state by itself.
    const OperatorCall call(name_, slot.master);
    slot.master.shared_state()->storage().begin_write(name_);
    refresh_master(slot.master.local(), slot.parameter.tensor.local());
    state[slot.parameter.name + kMasterWeightSuffix] = slot.master;
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state, const LoadOptions& options) {
  const StateDict own = state_dict();
  StateDict given = state;
  for (const Slot& slot : slots_) {
    const std::string& name = slot.parameter.name;
    if (slot.master.defined() && state.contains(name + ".step") &&
        !state.contains(name + kMasterWeightSuffix))
      given[name + kMasterWeightSuffix] = zeros(slot.master.spec(), slot.master.dtype());
  }
  load_state(own, given, options);
  // Ranks outside a number's mesh need it too.
  const auto number = [](const ShardTensor& x) {
    const MeshState& mesh = x.mesh().state();
    double value = mesh.coordinate ? x.item<double>() : 0;
    broadcast_to_non_members("load_state_dict", mesh, borrow(&value, {}));
    return value;
  };
  for (Slot& slot : slots_)
    slot.steps = std::llround(number(own.at(slot.parameter.name + ".step")));
  set_learning_rate(number(own.at("learning_rate")));
}

Sgd::Sgd(const NamedTensors& parameters, const SgdOptions& options)
    : Optimizer("Sgd", parameters, options.learning_rate,
                options.momentum != 0 ? std::vector{"momentum_buffer"} : std::vector<const char*>(),
                options.master_weights),
      options_(options) {
  check_option("Sgd", "momentum", options.momentum);
  check_option("Sgd", "dampening", options.dampening);
  check_option("Sgd", "weight_decay", options.weight_decay);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail_argument("Sgd: nesterov needs momentum and no dampening, and got %g and %g",
                  options.momentum, options.dampening);
  }
}

Update Sgd::update_at(int64_t step) const {
  using enum Update::Rule;
  return {.rule = options_.nesterov        ? kNesterov
                  : options_.momentum != 0 ? kMomentum
                                           : kPlain,
          .rate = learning_rate(),
          .penalty = options_.weight_decay,
          .shrinkage = 1,
          .first = {options_.momentum, step == 1 ? 1 : 1 - options_.dampening},
          .second = {},
          .correction = 0,
          .eps = 0};
}

Adam::Adam(const NamedTensors& parameters, const AdamOptions& options)
    : Optimizer("Adam", parameters, options.learning_rate, {"exp_avg", "exp_avg_sq"},
                options.master_weights),
      options_(checked_adam("Adam", options)) {}

Update Adam::update_at(int64_t step) const {
  return adam_update(options_, learning_rate(), step, /*is_decoupled=*/false);
}

AdamW::AdamW(const NamedTensors& parameters, const AdamWOptions& options)
    : Optimizer("AdamW", parameters, options.learning_rate, {"exp_avg", "exp_avg_sq"},
                options.master_weights),
      options_(checked_adam("AdamW", {options.learning_rate, options.beta1, options.beta2,
                                      options.eps, options.weight_decay})) {}

Update AdamW::update_at(int64_t step) const {
  return adam_update(options_, learning_rate(), step, /*is_decoupled=*/true);
}

}  // namespace shardtensor::nn
