#pragma once

// A fused program says what a group of operators computes for one element. It has no sizes, strides
// or numbers, and belongs to no device.

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal {

enum class Opcode : uint8_t {
  /// This gives the element of the input whose index is the first operand.
  kLoad,
  /// This gives the number whose index is the first operand.
  kNumber,
  /// This applies a `Function` to operands of a working dtype.
  kApply,
  kCast,
  kImaginaryPart,
  /// This makes a complex number from its real and imaginary parts.
  kComplex,
};

/// An instruction makes one value. Its operands are the indices of earlier instructions.
struct Instruction {
  static constexpr int kNone = -1;

  bool is_computed() const { return opcode > Opcode::kNumber; }

  friend auto operator<=>(const Instruction&, const Instruction&) = default;

  Opcode opcode;
  DType dtype;
  Function function = Function::kAdd;
  std::array<int, kMostOperands> operands = {kNone, kNone, kNone};
};

struct FusedProgram {
  struct Output {
    friend bool operator==(const Output&, const Output&) = default;

    int value;
    /// If this is set, the value is combined into totals. It is float32 or of a widest dtype.
    std::optional<ReduceOp> reduction = {};
  };

  friend bool operator==(const FusedProgram&, const FusedProgram&) = default;

  std::vector<Instruction> instructions;
  std::vector<Output> outputs;
  int inputs = 0;
  int numbers = 0;
};

}  // namespace shardtensor::internal
