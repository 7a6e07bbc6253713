#include "shardtensor/nn/grad_scaler.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/nn/clipping.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

// Within these bounds, the factor and its inverse are ordinary float32 numbers.
constexpr double kLeastLossFactor = 0x1p-64;
constexpr double kGreatestLossFactor = 0x1p64;

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options)
    : factor_(options.initial_factor), growth_interval_(options.growth_interval) {
  if (!(factor_ >= kLeastLossFactor && factor_ <= kGreatestLossFactor) || growth_interval_ < 1) {
    fail_argument(
        "GradScaler: got the initial factor %g and the growth interval %d; give a factor from "
        "2^-64 to 2^64, and an interval of 1 or more",
        factor_, growth_interval_);
  }
}

ShardTensor GradScaler::scale(const ShardTensor& loss) const {
  const OperatorCall call("GradScaler::scale", loss);
  return converted_to(loss, at_least_single(loss.dtype())) * factor_;
}

bool GradScaler::step(Optimizer& optimizer) {
  if (std::ranges::count(stepped_, &optimizer) != 0) {
    fail_argument(
        "GradScaler::step: this optimiser has already taken a step; call update() after each one");
  }
  NamedTensors parameters;
  parameters.reserve(optimizer.slots_.size());
  for (const Optimizer::Slot& slot : optimizer.slots_) parameters.push_back(slot.parameter);
  // With no limit, this only finds the largest magnitude on any rank.
  const bool is_finite = std::isfinite(clip_grad_norm(parameters, HUGE_VAL, {.ord = HUGE_VAL}));
  stepped_.push_back(&optimizer);
  has_overflowed_ |= !is_finite;
  if (is_finite) optimizer.step_with(1 / factor_);
  return is_finite;
}

void GradScaler::update() {
  if (stepped_.empty())
    fail_argument("GradScaler::update: no step has been taken; call step first");
  if (has_overflowed_) {
    factor_ = std::max(factor_ / 2, kLeastLossFactor);
    finite_steps_ = 0;
  } else if (++finite_steps_ == growth_interval_) {
    factor_ = std::min(factor_ * 2, kGreatestLossFactor);
    finite_steps_ = 0;
  }
  has_overflowed_ = false;
  stepped_.clear();
}

}  // namespace shardtensor::nn
