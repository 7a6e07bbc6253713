#include "shardtensor/ops/derivatives.h"

#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {

Tensors sum_over_tangents(const ForwardContext& context,
                          absl::FunctionRef<ShardTensor(int input)> term) {
  ShardTensor total;
  for (int input = 0; input < std::ssize(context.tangents); ++input) {
    const ShardTensor next = context.tangents[input].defined() ? term(input) : ShardTensor();
    if (next.defined()) total = total.defined() ? total + next : next;
  }
  return {total};
}

Tensors multilinear_jvp(const ForwardContext& context) {
  return sum_over_tangents(context, [&](int input) {
    Tensors factors(context.inputs.begin(), context.inputs.end());
    factors[input] = context.tangents[input];
    return context.dispatch_on(factors)[0];
  });
}

}  // namespace shardtensor::internal
