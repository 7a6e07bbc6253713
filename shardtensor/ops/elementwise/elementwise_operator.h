#pragma once

// Every elementwise operator runs through `ElementwiseOperator`.

#include <array>

#include "shardtensor/kernels/portable/function.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {

/// Holds what an elementwise derivative is computed from. Of the operands and the result, only
/// those that the operator saves are defined. Halves come as float32, unless the derivative has no
/// intermediate to round.
struct GradArgs {
  /// Returns the gradient times the conjugate of a holomorphic function's derivative, which is
  /// PyTorch's convention.
  ShardTensor mul_conj(const ShardTensor& derivative) const { return g * conjugated(derivative); }
  /// Returns `mul_conj(1 / divisor)`, computed as a division.
  ShardTensor div_conj(const ShardTensor& divisor) const { return g / conjugated(divisor); }

  // These are the operands.
  ShardTensor a;
  ShardTensor b;
  ShardTensor c;
  // These are the result, and the gradient with respect to it.
  ShardTensor y;
  ShardTensor g;
  /// This is the index of the operand that the gradient is for.
  int input;
};

/// These bits name members of `GradArgs`.
enum SavedOperands : uint8_t { kSaveA = 1, kSaveB = 2, kSaveC = 4, kSaveY = 8 };

/// Says which dtype an operator computes in if all its operands are bools or integers.
enum class IntegerRule : uint8_t {
  kUnchanged,
  kBoolAsInt8,
  kNarrowestFloat,
  kFloat64,
  /// The dtypes are unchanged, but are widened if a number among the operands does not fit.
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
  /// For each operand, these are the `SavedOperands` that its gradient needs.
  std::array<int, kMostOperands> saves = {};
  /// Returns the gradient of one operand, or an undefined tensor for 0. It gives the forward
  /// derivative too, since the Jacobian is diagonal. It is null only if the result is not inexact.
  ShardTensor (*derivative)(const GradArgs&) = nullptr;
  /// This says whether the operator commutes with a pending sum in all its operands.
  bool is_linear = false;
  /// This says whether the derivative is its own adjoint on complex numbers. Otherwise it is
  /// holomorphic.
  bool is_self_adjoint = false;
};

/// Describes a function that makes integers the narrowest floating-point dtype that holds them.
/// Each operand's gradient needs the same `saves`.
inline ElementwiseOperator smooth(const char* name, Function function, int saves,
                                  ShardTensor (*derivative)(const GradArgs&)) {
  return {.name = name,
          .function = function,
          .integers = IntegerRule::kNarrowestFloat,
          .saves = {saves, saves},
          .derivative = derivative};
}

/// This is the derivative of a function that is flat.
inline ShardTensor zero_gradient(const GradArgs& p) { return where(false, p.g, 0); }

/// Assigns `result` to `out` and returns `out`, or returns `result` if `out` is undefined.
inline ShardTensor stored(const ShardTensor& result, const ShardTensor& out) {
  return out.defined() ? assign(out, result) : result;
}

}  // namespace shardtensor::internal
