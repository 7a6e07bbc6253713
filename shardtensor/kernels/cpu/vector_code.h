#pragma once

// Vector code is a segment in terms of the processor's own operations, before registers are chosen.

#include <array>
#include <span>
#include <vector>

#include "shardtensor/kernels/cpu/machine_code.h"

namespace shardtensor::internal::cpu {

/// An operation makes one vector. A bool is a lane with all its bits set or clear.
struct VectorOp {
  enum class Kind : uint8_t {
    // These four are in memory. `detail` is a slot, the index of a number, or a `Constant`.
    kInput,
    kBoolInput,
    kNumber,
    kConstant,
    // These take one operand. For `kRound`, `detail` is a `Rounding`.
    kSqrt,
    kRound,
    // These take two. For `kCompare`, `detail` is a `Comparison`.
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kMin,
    kMax,
    kAnd,
    kAndNot,  ///< The first operand is the one that is inverted.
    kOr,
    kXor,
    kCompare,
    /// This takes the value for false, the value for true, and the condition.
    kBlend,
    // These write their operand to the slot `detail`.
    kStore,
    kBoolStore,
  };
  enum Constant : uint8_t { kZero, kOne, kSignBit, kAllBits, kInfinity, kConstantCount };
  // The next two have the values of x86's encodings.
  enum Rounding : uint8_t { kToNearest = 8, kDown, kUp, kTowardZero };
  enum Comparison : uint8_t {
    kEqual = 0,
    kUnordered = 3,
    kNotEqual = 4,
    kEqualOrUnordered = 8,
    kLess = 17,
    kLessEqual = 18,
  };

  bool is_in_memory() const { return kind <= Kind::kConstant; }
  bool is_store() const { return kind >= Kind::kStore; }

  Kind kind;
  std::array<int, 3> operands = {-1, -1, -1};
  int detail = 0;
};

/// Translates a segment. The arguments are those of `generate_machine_code`.
std::vector<VectorOp> to_vector_code(const FusedProgram& program, const Segment& segment,
                                     std::span<const int> slots);

}  // namespace shardtensor::internal::cpu
