#pragma once

// The one way that elementwise operators run.

#include <array>

#include "shardtensor/kernels/portable/function.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {

/// What a derivative is computed from. Of the tensors, only `g` and those that it keeps are set.
/// Halves come as float32, but for `g`, unless the derivative has no intermediate to round.
struct GradArgs {
  ShardTensor a;
  ShardTensor b;
  ShardTensor c;
  /// The result, and the gradient with respect to it.
  ShardTensor y;
  ShardTensor g;
  /// Which operand the gradient is for.
  int input;

  /// For a holomorphic function with this derivative, by PyTorch's convention.
  ShardTensor mul_conj(const ShardTensor& slope) const { return g * conjugated(slope); }
  ShardTensor div_conj(const ShardTensor& run) const { return g / conjugated(run); }
};

/// Bits that name members of `GradArgs`.
enum Kept : uint8_t { kKeepA = 1, kKeepB = 2, kKeepC = 4, kKeepY = 8 };

/// What becomes of bools and integers.
enum class Exact : uint8_t {
  kAsTheyAre,
  kBoolAsInt8,
  kNarrowestFloat,
  kFloat64,
  /// As they are, and a number among them counts with its value.
  kCompared,
};

struct Pointwise {
  const char* name;
  Function function;
  Exact exact = Exact::kAsTheyAre;
  /// By operand: what its derivative needs.
  std::array<int, kMostOperands> keeps = {};
  /// Null if the result has no gradient.
  ShardTensor (*derivative)(const GradArgs&) = nullptr;
  /// Whether it commutes with a pending sum in all its operands.
  bool is_linear = false;

  ShardTensor operator()(std::initializer_list<const Operand*> operands,
                         const ShardTensor& out = {}) const;
  ShardTensor operator()(const ShardTensor& x, const ShardTensor& out) const {
    const Operand operand = Lender::lend(x);
    return (*this)({&operand}, out);
  }
};

/// `result`, or `out` once that has been assigned it, if it is defined.
inline ShardTensor stored(const ShardTensor& result, const ShardTensor& out) {
  return out.defined() ? assign(out, result) : result;
}

}  // namespace shardtensor::internal
