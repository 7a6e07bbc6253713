#pragma once

#include <cstdint>
#include <functional>

namespace shardtensor::nn {

/// A schedule gives the learning rate at a step or epoch, counted from 0. It has no state to save:
///
///     optimizer.set_learning_rate(schedule(step));
using Schedule = std::function<double(int64_t step)>;

Schedule constant_schedule(double rate);
/// The rate is multiplied by `factor` once every `period` steps.
Schedule exponential_schedule(double rate, double factor, int64_t period = 1);
/// These two reach `last_rate` at step `steps`, and stay there.
Schedule linear_schedule(double rate, int64_t steps, double last_rate = 0);
Schedule cosine_schedule(double rate, int64_t steps, double last_rate = 0);
/// The rate rises evenly over `steps` steps to the first rate of `later`, which then begins.
Schedule with_warm_up(int64_t steps, const Schedule& later);

}  // namespace shardtensor::nn
