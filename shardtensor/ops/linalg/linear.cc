#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/linalg/half_linear.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

ShardTensor linear(const Operand& x, const Operand& weight, const Operand& bias) {
  const SomeOperands operands("linear", {x, weight}, {bias});
  const OperatorCall call("linear", operands.given);
  const Shape& shape = operands[1].shape();
  if (shape.size() != 2 || operands[0].ndim() == 0 ||
      operands[0].shape()[operands[0].ndim() - 1] != shape[1])
    throw_invalid_argument("the input has to be [..., inputs], and the weight [outputs, inputs]");
  if (operands[2].defined() && operands[2].shape() != Shape{shape[0]})
    throw_invalid_argument("the bias has to have the shape [%d]", shape[0]);
  if (is_half(operands[0].dtype()) && operands[0].dtype() == operands[1].dtype()) {
    const DType result = result_type(operands.given);
    const ShardTensor product = unrounded_linear(operands[0], operands[1], is_half(result));
    return converted_to(operands[2].defined() ? product + operands[2] : product, result);
  }
  if (!operands[2].defined()) return matmul(operands[0], transpose(operands[1]));
  // A product of halves is rounded only after the bias is added.
  const DType dtype = promote_types(operands[0].dtype(), operands[1].dtype());
  const ShardTensor input =
      is_half(dtype) ? converted_to(operands[0], DType::kFloat32) : operands[0];
  return converted_to(matmul(input, transpose(operands[1])) + operands[2],
                      promote_types(dtype, operands[2].dtype()));
}

}  // namespace shardtensor
