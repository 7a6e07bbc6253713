#pragma once

// Vector code is a segment in terms of the processor's own operations, before registers are chosen.

#include <array>
#include <span>
#include <vector>

#include "shardtensor/kernels/cpu/machine_code.h"

namespace shardtensor::internal::cpu {

/// An operation makes one vector. A bool is a lane with all its bits set or clear. Complex numbers
/// are computed as a vector of real parts and one of imaginary parts.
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
    // These rearrange two vectors. `detail` is 0 for the first result, and 1 for the second.
    kHalves,      ///< The results are the first halves of both, and the second halves.
    kSeparate,    ///< Within each half, the results are the even lanes of both, and the odd lanes.
    kInterleave,  ///< This undoes `kSeparate`.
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
  /// Complex numbers take two vectors in memory. This is 0 or 1 for an input or store of one of
  /// those, and -1 otherwise.
  int of_pair = -1;
};

/// Translates a segment. The arguments are those of `generate_machine_code`.
std::vector<VectorOp> to_vector_code(const FusedProgram& program, const Segment& segment,
                                     std::span<const int> slots);

}  // namespace shardtensor::internal::cpu
