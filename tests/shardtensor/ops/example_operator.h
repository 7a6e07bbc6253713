#pragma once

#include "shardtensor/core/local_primitive.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/shardtensor.h"

namespace shardtensor::internal {

class SquaredDistance final : public LocalPrimitive {
 public:
  uint64_t hash() const override { return hash_of("SquaredDistance"); }
  ShardingRule sharding_rule(Inputs /*inputs*/) const override {
    // Cutting k leaves each rank with one term of the result.
    return ShardingRule({"mk", "mk"}, "m").reduces('k');
  }
  Tensor run_local(Parts parts, const LocalResult& result) const override {
    const Tensor gap = applied(Function::kSubtract, kWide, {parts[0], parts[1]});
    const Tensor totals = fresh_totals(ReduceOp::kSum, {result.shape[0], 1}, kWide, gap.device());
    reduce_into(ReduceOp::kSum, totals, applied(Function::kMultiply, kWide, {gap, gap}));
    return reshaped(totals, result.shape).astype(result.dtype);
  }
  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  Tensors vjp(const BackwardContext& c) const override {
    const ShardTensor of_a = 2 * (c.inputs[0] - c.inputs[1]) * unsqueeze(c.gradient(), 1);
    return c.for_each_wanted([&](int input) { return input == 0 ? of_a : -of_a; });
  }
  Tensors jvp(const ForwardContext& c) const override {
    return sum_over_tangents(c, [&](int input) {
      return 2 * sum((c.inputs[input] - c.inputs[1 - input]) * c.tangents[input], 1);
    });
  }
};

/// Returns the squared distance between each row of `a` and the same row of `b`. Collective.
inline ShardTensor squared_distance(const ShardTensor& a, const ShardTensor& b) {
  const Tensors inputs = {a, b};
  const OperatorCall call("squared_distance", inputs);
  if (a.ndim() != 2 || a.shape() != b.shape() || a.dtype() != real_result_type(inputs))
    throw_invalid_argument("pass two matrices of one shape and one floating-point dtype");
  return dispatch(SquaredDistance(), inputs);
}

}  // namespace shardtensor::internal
