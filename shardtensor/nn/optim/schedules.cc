#include "shardtensor/nn/schedules.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::nn {
namespace {

void check_schedule(const char* name, int64_t steps, std::initializer_list<double> numbers) {
  if (steps < 1) internal::fail_argument("%s: got %d steps; give at least 1", name, steps);
  for (const double number : numbers) {
    if (!(number >= 0 && std::isfinite(number)))
      internal::fail_argument("%s: got %g; rates and factors are finite, and 0 or more", name,
                              number);
  }
}

double progress(int64_t step, int64_t steps) {
  return std::clamp(static_cast<double>(step) / static_cast<double>(steps), 0.0, 1.0);
}

}  // namespace

Schedule constant_schedule(double rate) {
  check_schedule("constant_schedule", 1, {rate});
  return [=](int64_t) { return rate; };
}

Schedule exponential_schedule(double rate, double factor, int64_t period) {
  check_schedule("exponential_schedule", period, {rate, factor});
  return [=](int64_t step) { return rate * std::pow(factor, std::max<int64_t>(step, 0) / period); };
}

Schedule linear_schedule(double rate, int64_t steps, double last_rate) {
  check_schedule("linear_schedule", steps, {rate, last_rate});
  return [=](int64_t step) { return std::lerp(rate, last_rate, progress(step, steps)); };
}

Schedule cosine_schedule(double rate, int64_t steps, double last_rate) {
  check_schedule("cosine_schedule", steps, {rate, last_rate});
  return [=](int64_t step) {
    return std::lerp(rate, last_rate, (1 - std::cos(std::numbers::pi * progress(step, steps))) / 2);
  };
}

Schedule with_warm_up(int64_t steps, const Schedule& later) {
  if (steps < 0 || !later)
    internal::fail_argument("with_warm_up: got %d steps; give 0 or more, and a schedule", steps);
  return [=](int64_t step) {
    return step < steps ? later(0) * progress(step + 1, steps + 1) : later(step - steps);
  };
}

}  // namespace shardtensor::nn
