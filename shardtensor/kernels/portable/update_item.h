#pragma once

#include <cmath>
#include <type_traits>

#include "shardtensor/base/host_device.h"
#include "shardtensor/base/strided/half_math.h"
#include "shardtensor/base/util/dispatch.h"
#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

/// Updates the moments of element `i`, and returns its new value.
template <typename T, Update::Rule kRule>
SHARDTENSOR_FN T updated_value(const Update& update, T value, T given_gradient, T* first, T* second,
                               int64_t i) {
  const T unscaled = T(update.gradient_factor) * given_gradient;
  const T gradient = update.penalty != 0 ? unscaled + T(update.penalty) * value : unscaled;
  T step = gradient;
  if constexpr (kRule != Update::Rule::kPlain)
    step = first[i] = T(update.first.kept) * first[i] + T(update.first.taken) * gradient;
  if constexpr (kRule == Update::Rule::kNesterov) step = gradient + T(update.first.kept) * step;
  if constexpr (kRule == Update::Rule::kAdam) {
    second[i] = T(update.second.kept) * second[i] + T(update.second.taken) * gradient * gradient;
    step /= std::sqrt(second[i]) * T(update.correction) + T(update.eps);
  }
  return T(update.shrinkage) * value - T(update.rate) * step;
}

template <typename T, Update::Rule kRule>
SHARDTENSOR_FN void update_by_rule(const CompactArgs<Update>& args, int64_t begin, int64_t end) {
  using Real = std::conditional_t<kIsHalf<T>, float, T>;
  const Update update = args.operation;
  T* __restrict values = args.array<T>(Update::kValues);
  const T* __restrict gradients = args.array<T>(Update::kGradient);
  Real* __restrict first = args.array<Real>(Update::kFirstMoment);
  Real* __restrict second = args.array<Real>(Update::kSecondMoment);
  if constexpr (!kIsHalf<T>) {
    for (int64_t i = begin; i < end; ++i)
      values[i] = updated_value<T, kRule>(update, values[i], gradients[i], first, second, i);
  } else if (float* __restrict master = args.array<float>(Update::kMaster); master != nullptr) {
    for (int64_t i = begin; i < end; ++i) {
      // A master that does not round to the value is out of date, since the program has changed
      // that value.
      const auto value = with_bits_of<float>(select_bits(
          float_to_half<T>(master[i]).bits == values[i].bits, with_bits_of<uint32_t>(master[i]),
          with_bits_of<uint32_t>(half_to_float(values[i]))));
      const float next =
          updated_value<float, kRule>(update, value, half_to_float(gradients[i]), first, second, i);
      master[i] = next;
      values[i].bits = float_to_half<T>(next).bits;
    }
  } else {
    for (int64_t i = begin; i < end; ++i) {
      const float next = updated_value<float, kRule>(update, half_to_float(values[i]),
                                                     half_to_float(gradients[i]), first, second, i);
      values[i].bits = float_to_half<T>(next).bits;
    }
  }
}

template <typename T>
SHARDTENSOR_FN void update_as(const CompactArgs<Update>& args, int64_t begin, int64_t end) {
  using Rule = Update::Rule;
  if (args.operation.rule == Rule::kPlain) update_by_rule<T, Rule::kPlain>(args, begin, end);
  if (args.operation.rule == Rule::kMomentum) update_by_rule<T, Rule::kMomentum>(args, begin, end);
  if (args.operation.rule == Rule::kNesterov) update_by_rule<T, Rule::kNesterov>(args, begin, end);
  if (args.operation.rule == Rule::kAdam) update_by_rule<T, Rule::kAdam>(args, begin, end);
}

SHARDTENSOR_FN inline void update_items(const CompactArgs<Update>& args, int64_t begin,
                                        int64_t end) {
  if (args.dtype == DType::kFloat16) update_as<Float16>(args, begin, end);
  if (args.dtype == DType::kBFloat16) update_as<BFloat16>(args, begin, end);
  if (args.dtype == DType::kFloat32) update_as<float>(args, begin, end);
  if (args.dtype == DType::kFloat64) update_as<double>(args, begin, end);
}

}  // namespace shardtensor::internal
