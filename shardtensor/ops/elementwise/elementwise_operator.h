#pragma once

// The one way that elementwise operators run.

#include <array>

#include "shardtensor/kernels/portable/function.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {

/// What an elementwise derivative is computed from. Of the operands and the result, only those that
/// the operator saves are defined. Halves come as float32, unless the derivative has no
/// intermediate to round.
struct GradArgs {
  /// The gradient times the conjugate of a holomorphic function's derivative, which is PyTorch's
  /// convention.
  ShardTensor mul_conj(const ShardTensor& derivative) const { return g * conjugated(derivative); }
  /// Likewise for a derivative of 1 / `divisor`.
  ShardTensor div_conj(const ShardTensor& divisor) const { return g / conjugated(divisor); }

  // The operands.
  ShardTensor a;
  ShardTensor b;
  ShardTensor c;
  // The result, and the gradient with respect to it.
  ShardTensor y;
  ShardTensor g;
  /// The operand that the gradient is for.
  int input;
};

/// Bits that name members of `GradArgs`.
enum SavedOperands : uint8_t { kSaveA = 1, kSaveB = 2, kSaveC = 4, kSaveY = 8 };

/// The dtype that an operator computes in if all its operands are bools or integers.
enum class IntegerRule : uint8_t {
  kUnchanged,
  kBoolAsInt8,
  kNarrowestFloat,
  kFloat64,
  /// They are unchanged, and a number among them counts with its value.
  kCompared,
};

/// Describes an elementwise operator. Calling it checks the operands and dispatches it.
struct ElementwiseOperator {
  ShardTensor operator()(std::initializer_list<const Operand*> operands,
                         const ShardTensor& out = {}) const;
  ShardTensor operator()(const ShardTensor& x, const ShardTensor& out = {}) const {
    const Operand operand = Lender::lend(x);
    return (*this)({&operand}, out);
  }

  const char* name;
  Function function;
  IntegerRule integers = IntegerRule::kUnchanged;
  /// For each operand, the `SavedOperands` that its gradient needs.
  std::array<int, kMostOperands> saves = {};
  /// Returns the gradient of one operand, or an undefined tensor for 0. It gives the forward
  /// derivative too, since the Jacobian is diagonal. It is null only if the result is not inexact.
  ShardTensor (*derivative)(const GradArgs&) = nullptr;
  /// Whether it commutes with a pending sum in all its operands.
  bool is_linear = false;
  /// Whether its derivative is its own adjoint on complex numbers. Otherwise it is holomorphic.
  bool is_self_adjoint = false;
};

/// `result`, or `out` once that has been assigned it, if it is defined.
inline ShardTensor stored(const ShardTensor& result, const ShardTensor& out) {
  return out.defined() ? assign(out, result) : result;
}

}  // namespace shardtensor::internal
