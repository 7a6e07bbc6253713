#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <vector>

#include "shardtensor/fusion/expression_graph.h"

namespace shardtensor::internal {

/// A formula computes an element from its position. It can run at once or be deferred, and gives
/// the same bits either way.
class Formula {
 public:
  /// The position is an int64.
  static Formula position();
  /// Both parts are float64.
  static Formula complex(const Formula& real, const Formula& imaginary);
  /// Does what the kernel `apply` does. Some operand has to depend on the position.
  Formula(Function function, DType dtype, std::vector<Formula> operands);
  template <std::convertible_to<Scalar> T>
  Formula(T number) : Formula(Step{.number = number}) {}  // NOLINT(google-explicit-constructor)

  Tensor evaluate(const Tensor& positions) const;
  ExpressionId defer(ExpressionGraph& graph, ExpressionId positions) const;

 private:
  struct Step {
    Opcode opcode = Opcode::kNumber;
    Function function = Function::kAdd;
    DType dtype = DType::kInt64;
    Scalar number = {};
    std::vector<Formula> operands = {};
  };

  explicit Formula(Step step) : step_(std::make_shared<const Step>(std::move(step))) {}

  // A step that several others use is computed once.
  Tensor evaluate(const Tensor& positions, std::map<const Step*, Tensor>& shared) const;

  std::shared_ptr<const Step> step_;
};

}  // namespace shardtensor::internal
