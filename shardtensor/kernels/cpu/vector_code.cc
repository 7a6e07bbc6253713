#include "shardtensor/kernels/cpu/vector_code.h"

#include <algorithm>

namespace shardtensor::internal::cpu {
namespace {

bool is_vector_dtype(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 || dtype == DType::kBool;
}

bool has_vector_code(Function function, DType operands) {
  using enum Function;
  constexpr std::array kOfBools = {kInvert, kAnd, kOr, kXor, kEqual, kNotEqual};
  constexpr std::array kOfFloats = {
      kNegative, kAbs,     kSign,     kFloor,          kCeil,     kTrunc,  kRound,
      kSqrt,     kPowHalf, kIsFinite, kOneMinusSquare, kIsNan,    kEqual,  kNotEqual,
      kLess,     kAdd,     kSubtract, kLessEqual,      kMultiply, kDivide, kMinimum,
      kMaximum,  kGate,    kWeigh,    kWhere,          kClip};
  return (operands == DType::kBool ? std::ranges::count(kOfBools, function)
                                   : std::ranges::count(kOfFloats, function)) != 0;
}

class Translator {
 public:
  using enum VectorOp::Kind;

  Translator(const FusedProgram& program, std::span<const int> slots)
      : program_(program), slots_(slots), ops_of_(program.instructions.size(), -1) {
    constants_.fill(-1);
  }

  std::vector<VectorOp> translate(const Segment& segment) {
    for (const int value : segment.instructions) {
      const Instruction& instruction = program_.instructions[value];
      ops_of_[value] = compute(instruction);
      for (const Segment::Store& store : segment.stores) {
        if (store.value != value) continue;
        add(instruction.dtype == DType::kBool ? kBoolStore : kStore, ops_of_[value], -1,
            store.slot);
      }
    }
    return std::move(ops_);
  }

 private:
  int add(VectorOp::Kind kind, int a = -1, int b = -1, int detail = 0) {
    ops_.push_back({kind, {a, b, -1}, detail});
    return static_cast<int>(ops_.size()) - 1;
  }
  int compare(VectorOp::Comparison how, int a, int b) { return add(kCompare, a, b, how); }
  int choose(int condition, int yes, int no) {
    const int blend = add(kBlend, no, yes);
    ops_[blend].operands[2] = condition;
    return blend;
  }
  int constant(VectorOp::Constant which) {
    if (constants_[which] < 0) constants_[which] = add(kConstant, -1, -1, which);
    return constants_[which];
  }
  int magnitude(int a) { return add(kAndNot, constant(VectorOp::kSignBit), a); }
  int inverted(int a) { return add(kXor, a, constant(VectorOp::kAllBits)); }

  int operand(int value) {
    if (value == Instruction::kNone) return -1;
    const Instruction& source = program_.instructions[value];
    int& op = ops_of_[value];
    if (op < 0 && source.opcode == Opcode::kNumber) op = add(kNumber, -1, -1, source.operands[0]);
    if (op < 0) op = add(source.dtype == DType::kBool ? kBoolInput : kInput, -1, -1, slots_[value]);
    return op;
  }

  // NaN wins, and -0 is less than 0, which the processor's own instructions do not see to.
  int extreme(bool is_max, int a, int b) {
    const int of_equals = add(is_max ? kAnd : kOr, a, b);
    const int of_others = add(is_max ? kMax : kMin, a, b);
    const int ordered = choose(compare(VectorOp::kEqual, a, b), of_equals, of_others);
    const int not_a_number = add(kAdd, a, b);
    return choose(compare(VectorOp::kUnordered, a, b), not_a_number, ordered);
  }

  int sign(int a) {
    const int zero = constant(VectorOp::kZero);
    const int sign_bit = add(kAnd, a, constant(VectorOp::kSignBit));
    const int unit = add(kOr, sign_bit, constant(VectorOp::kOne));
    const int itself = add(kAdd, a, zero);
    return choose(compare(VectorOp::kEqualOrUnordered, a, zero), itself, unit);
  }

  int compute(const Instruction& instruction) {
    const int a = operand(instruction.operands[0]);
    const int b = operand(instruction.operands[1]);
    const int c = operand(instruction.operands[2]);
    const bool is_of_bools = program_.instructions[instruction.operands[0]].dtype == DType::kBool;
    if (instruction.opcode == Opcode::kCast) {
      return is_of_bools ? add(kAnd, a, constant(VectorOp::kOne))
                         : compare(VectorOp::kNotEqual, a, constant(VectorOp::kZero));
    }
    switch (instruction.function) {
      case Function::kNegative:
        return add(kXor, a, constant(VectorOp::kSignBit));
      case Function::kAbs:
        return magnitude(a);
      case Function::kSign:
        return sign(a);
      case Function::kInvert:
        return inverted(a);
      case Function::kFloor:
        return add(kRound, a, -1, VectorOp::kDown);
      case Function::kCeil:
        return add(kRound, a, -1, VectorOp::kUp);
      case Function::kTrunc:
        return add(kRound, a, -1, VectorOp::kTowardZero);
      case Function::kRound:
        return add(kRound, a, -1, VectorOp::kToNearest);
      case Function::kSqrt:
        return add(kSqrt, a);
      case Function::kPowHalf: {
        const int size = magnitude(a);
        const int root = magnitude(add(kSqrt, a));
        return choose(compare(VectorOp::kEqual, size, constant(VectorOp::kInfinity)), size, root);
      }
      case Function::kOneMinusSquare: {
        const int below = add(kSubtract, constant(VectorOp::kOne), a);
        return add(kMultiply, below, add(kAdd, a, constant(VectorOp::kOne)));
      }
      case Function::kIsFinite: {
        const int size = magnitude(a);
        return compare(VectorOp::kLess, size, constant(VectorOp::kInfinity));
      }
      case Function::kIsNan:
        return compare(VectorOp::kUnordered, a, a);
      case Function::kEqual:
        return is_of_bools ? inverted(add(kXor, a, b)) : compare(VectorOp::kEqual, a, b);
      case Function::kNotEqual:
        return is_of_bools ? add(kXor, a, b) : compare(VectorOp::kNotEqual, a, b);
      case Function::kLess:
        return compare(VectorOp::kLess, a, b);
      case Function::kLessEqual:
        return compare(VectorOp::kLessEqual, a, b);
      case Function::kAdd:
        return add(kAdd, a, b);
      case Function::kSubtract:
        return add(kSubtract, a, b);
      case Function::kMultiply:
        return add(kMultiply, a, b);
      case Function::kDivide:
        return add(kDivide, a, b);
      case Function::kMinimum:
        return extreme(/*is_max=*/false, a, b);
      case Function::kMaximum:
        return extreme(/*is_max=*/true, a, b);
      case Function::kClip:
        return extreme(/*is_max=*/false, extreme(/*is_max=*/true, a, b), c);
      case Function::kGate:
        return add(kAndNot, compare(VectorOp::kLessEqual, a, constant(VectorOp::kZero)), b);
      case Function::kWeigh: {
        const int product = add(kMultiply, a, b);
        return add(kAndNot, compare(VectorOp::kEqual, b, constant(VectorOp::kZero)), product);
      }
      case Function::kAnd:
        return add(kAnd, a, b);
      case Function::kOr:
        return add(kOr, a, b);
      case Function::kXor:
        return add(kXor, a, b);
      default:
        return choose(a, b, c);
    }
  }

  const FusedProgram& program_;
  std::span<const int> slots_;
  std::vector<int> ops_of_;
  std::array<int, VectorOp::kConstantCount> constants_;
  std::vector<VectorOp> ops_;
};

}  // namespace

std::optional<DType> segment_dtype(const FusedProgram& program, const Instruction& instruction) {
  const bool is_cast = instruction.opcode == Opcode::kCast;
  if (!is_cast && instruction.opcode != Opcode::kApply) return std::nullopt;
  const int last = is_cast ? 0 : arity_of(instruction.function) - 1;
  const DType operands = program.instructions[instruction.operands[last]].dtype;
  if (!is_vector_dtype(operands) || !is_vector_dtype(instruction.dtype)) return std::nullopt;
  const bool has_code = is_cast ? (operands == DType::kBool) != (instruction.dtype == DType::kBool)
                                : has_vector_code(instruction.function, operands);
  return has_code ? std::optional(std::max(operands, instruction.dtype)) : std::nullopt;
}

std::vector<VectorOp> to_vector_code(const FusedProgram& program, const Segment& segment,
                                     std::span<const int> slots) {
  return Translator(program, slots).translate(segment);
}

}  // namespace shardtensor::internal::cpu
