#include "shardtensor/core/operands.h"

#include <algorithm>

#include "shardtensor/base/fail.h"

namespace shardtensor::internal {

void check_operands(const char* operation, DType dtype, const ShardTensor& out,
                    std::span<const ShardTensor* const> inputs) {
  const auto check = [&](const ShardTensor& tensor) {
    if (tensor.state(operation).local.dtype() != dtype) {
      fail_argument(
          "%s: it is called for %s, but got %s; make its type argument and every "
          "field's dtype the same",
          operation, to_string(dtype), to_string(tensor));
    }
    if (tensor.shape() != out.shape()) {
      fail_argument("%s: the output has shape %s and an input has shape %s; make them equal",
                    operation, to_string(out.shape()), to_string(tensor.shape()));
    }
  };
  check(out);
  for (const ShardTensor* input : inputs) check(*input);
  if (std::ranges::any_of(out.placements(), &Placement::is_partial)) {
    fail_argument(
        "%s: the output is placed %s, and would be counted once per term; give it Shard "
        "or Replicate placements",
        operation, to_string(out.placements()));
  }
}

Locals locals_of(const ShardTensor& out, const Inputs& inputs) {
  Locals locals = {&out.local()};
  for (const ShardTensor& input : inputs) locals.push_back(&input.local());
  return locals;
}

}  // namespace shardtensor::internal
