#pragma once

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

template <typename T, Update::Rule kRule>
SHARDTENSOR_FN void update_by_rule(const CompactArgs<Update>& args, int64_t begin, int64_t end) {
  const Update update = args.operation;
  T* __restrict values = args.array<T>(Update::kValues);
  const T* __restrict gradients = args.array<T>(Update::kGradient);
  T* __restrict first = args.array<T>(Update::kFirstMoment);
  T* __restrict second = args.array<T>(Update::kSecondMoment);
  for (int64_t i = begin; i < end; ++i) {
    const T gradient =
        update.penalty != 0 ? gradients[i] + T(update.penalty) * values[i] : gradients[i];
    T step = gradient;
    if constexpr (kRule != Update::Rule::kPlain)
      step = first[i] = T(update.first.kept) * first[i] + T(update.first.taken) * gradient;
    if constexpr (kRule == Update::Rule::kNesterov) step = gradient + T(update.first.kept) * step;
    if constexpr (kRule == Update::Rule::kAdam) {
      second[i] = T(update.second.kept) * second[i] + T(update.second.taken) * gradient * gradient;
      step /= std::sqrt(second[i]) * T(update.correction) + T(update.eps);
    }
    values[i] = T(update.shrinkage) * values[i] - T(update.rate) * step;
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
  args.dtype == DType::kFloat32 ? update_as<float>(args, begin, end)
                                : update_as<double>(args, begin, end);
}

}  // namespace shardtensor::internal
