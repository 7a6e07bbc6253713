#include "shardtensor/ops/creation/formula.h"

#include <absl/container/inlined_vector.h>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {

Formula Formula::position() { return Formula(Step{.opcode = Opcode::kLoad}); }

Formula Formula::complex(const Formula& real, const Formula& imaginary) {
  return Formula(
      Step{.opcode = Opcode::kComplex, .dtype = DType::kComplex128, .operands = {real, imaginary}});
}

Formula::Formula(Function function, DType dtype, std::vector<Formula> operands)
    : Formula(Step{Opcode::kApply, function, dtype, {}, std::move(operands)}) {}

Tensor Formula::evaluate(const Tensor& positions) const {
  std::map<const Step*, Tensor> shared;
  return evaluate(positions, shared);
}

Tensor Formula::evaluate(const Tensor& positions, std::map<const Step*, Tensor>& shared) const {
  const Step& step = *step_;
  if (step.opcode == Opcode::kLoad) return positions;
  if (const auto found = shared.find(&step); found != shared.end()) return found->second;
  std::array<Tensor, kMostOperands> tensors;
  absl::InlinedVector<Argument, kMostOperands> arguments;
  for (const Formula& operand : step.operands) {
    if (operand.step_->opcode == Opcode::kNumber) {
      arguments.emplace_back(operand.step_->number);
    } else {
      arguments.emplace_back(tensors[arguments.size()] = operand.evaluate(positions, shared));
    }
  }
  const DType dtype = is_predicate(step.function) ? DType::kBool : step.dtype;
  // An operand that nothing else holds takes the result.
  const bool reuses =
      tensors[0].defined() && tensors[0].dtype() == dtype && tensors[0].storage().is_private();
  Tensor result = reuses ? tensors[0] : Tensor::empty(positions.shape(), dtype, positions.device());
  if (step.opcode == Opcode::kComplex) {
    part_of(result, /*is_imaginary=*/false).copy_from(tensors[0]);
    part_of(result, /*is_imaginary=*/true).copy_from(tensors[1]);
  } else {
    apply(step.function, step.dtype, result, arguments);
  }
  if (step_.use_count() > 1) shared[&step] = result;
  return result;
}

ExpressionId Formula::defer(ExpressionGraph& graph, ExpressionId positions) const {
  const ShardSpec spec = graph.spec_of(positions);
  std::map<const Step*, ExpressionId> known;
  const auto add = [&](const auto& self, const Step& step) -> ExpressionId {
    if (step.opcode == Opcode::kLoad) return positions;
    if (step.opcode == Opcode::kNumber) return graph.number(step.number, spec);
    if (const auto found = known.find(&step); found != known.end()) return found->second;
    absl::InlinedVector<ExpressionId, kMostOperands> operands;
    for (const Formula& operand : step.operands) operands.push_back(self(self, *operand.step_));
    return known[&step] = step.opcode == Opcode::kApply
                              ? graph.apply(step.function, step.dtype, operands)
                              : graph.compute(step.opcode, step.dtype, operands);
  };
  return add(add, *step_);
}

}  // namespace shardtensor::internal
