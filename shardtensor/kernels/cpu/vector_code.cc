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
      kNegative, kAbs,     kSign,     kFloor,          kCeil,     kTrunc,       kRound,
      kSqrt,     kPowHalf, kIsFinite, kOneMinusSquare, kIsNan,    kEqual,       kNotEqual,
      kLess,     kAdd,     kSubtract, kLessEqual,      kMultiply, kDivide,      kMinimum,
      kMaximum,  kGate,    kWeigh,    kWhere,          kClip,     kPowMinusHalf};
  constexpr std::array kOfComplex = {kNegative, kConj, kAdd, kSubtract, kMultiply, kWhere};
  if (is_complex(operands)) return std::ranges::count(kOfComplex, function) != 0;
  return (operands == DType::kBool ? std::ranges::count(kOfBools, function)
                                   : std::ranges::count(kOfFloats, function)) != 0;
}

// Casts between precisions would change the number of lanes.
bool has_vector_cast(DType to, DType from) {
  if (to == DType::kBool) return from != to && !is_complex(from);
  return from == DType::kBool || (from != to && real_dtype(from) == real_dtype(to));
}

class Translator {
 public:
  using enum VectorOp::Kind;

  Translator(const FusedProgram& program, std::span<const int> slots)
      : program_(program),
        slots_(slots),
        ops_of_(program.instructions.size(), -1),
        parts_of_(program.instructions.size(), {-1, -1}) {
    constants_.fill(-1);
  }

  std::vector<VectorOp> translate(const Segment& segment) {
    for (const int value : segment.instructions) {
      const Instruction& instruction = program_.instructions[value];
      if (is_complex(instruction.dtype)) {
        parts_of_[value] = compute_complex(instruction);
      } else {
        ops_of_[value] = compute(instruction);
      }
      for (const Segment::Store& store : segment.stores) {
        if (store.value == value) add_store(value, store.slot);
      }
    }
    return std::move(ops_);
  }

 private:
  using Pair = std::array<int, 2>;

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
  int negated(int a) { return add(kXor, a, constant(VectorOp::kSignBit)); }
  int inverted(int a) { return add(kXor, a, constant(VectorOp::kAllBits)); }

  int operand(int value) {
    if (value == Instruction::kNone) return -1;
    const Instruction& source = program_.instructions[value];
    int& op = ops_of_[value];
    if (op < 0 && source.opcode == Opcode::kNumber) op = add(kNumber, -1, -1, source.operands[0]);
    if (op < 0) op = add(source.dtype == DType::kBool ? kBoolInput : kInput, -1, -1, slots_[value]);
    return op;
  }

  Pair rearranged(VectorOp::Kind kind, Pair pair) {
    return {add(kind, pair[0], pair[1], 0), add(kind, pair[0], pair[1], 1)};
  }

  // Returns the real and the imaginary parts of a complex value.
  Pair parts(int value) {
    const Instruction& source = program_.instructions[value];
    Pair& pair = parts_of_[value];
    if (pair[0] >= 0) return pair;
    if (source.opcode == Opcode::kNumber) {
      pair.fill(operand(value));
    } else {
      for (const int index : {0, 1}) {
        pair[index] = add(kInput, -1, -1, slots_[value]);
        ops_.back().of_pair = index;
      }
      pair = rearranged(kHalves, pair);
    }
    return pair = rearranged(kSeparate, pair);
  }

  void add_store(int value, int slot) {
    const DType dtype = program_.instructions[value].dtype;
    if (!is_complex(dtype))
      return void(add(dtype == DType::kBool ? kBoolStore : kStore, ops_of_[value], -1, slot));
    const Pair pair = rearranged(kHalves, rearranged(kInterleave, parts_of_[value]));
    for (const int index : {0, 1}) {
      add(kStore, pair[index], -1, slot);
      ops_.back().of_pair = index;
    }
  }

  Pair compute_complex(const Instruction& instruction) {
    const auto [first, second, third] = instruction.operands;
    if (instruction.opcode == Opcode::kComplex) return {operand(first), operand(second)};
    if (instruction.opcode == Opcode::kCast) {
      const bool is_of_bools = program_.instructions[first].dtype == DType::kBool;
      return {is_of_bools ? compute(instruction) : operand(first), constant(VectorOp::kZero)};
    }
    if (instruction.function == Function::kWhere) {
      const int condition = operand(first);
      const Pair yes = parts(second);
      const Pair no = parts(third);
      return {choose(condition, yes[0], no[0]), choose(condition, yes[1], no[1])};
    }
    const Pair a = parts(first);
    if (instruction.function == Function::kNegative) return {negated(a[0]), negated(a[1])};
    if (instruction.function == Function::kConj) return {a[0], negated(a[1])};
    const Pair b = parts(second);
    if (instruction.function != Function::kMultiply) {
      const VectorOp::Kind kind = instruction.function == Function::kAdd ? kAdd : kSubtract;
      return {add(kind, a[0], b[0]), add(kind, a[1], b[1])};
    }
    const Pair straight = {add(kMultiply, a[0], b[0]), add(kMultiply, a[1], b[1])};
    const int real = add(kSubtract, straight[0], straight[1]);
    const Pair crossed = {add(kMultiply, a[0], b[1]), add(kMultiply, a[1], b[0])};
    return {real, add(kAdd, crossed[0], crossed[1])};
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
    if (is_complex(program_.instructions[instruction.operands[0]].dtype))
      return parts(instruction.operands[0])[instruction.opcode == Opcode::kImaginaryPart ? 1 : 0];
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
        return negated(a);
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
      case Function::kPowHalf:
      case Function::kPowMinusHalf: {
        const int size = magnitude(a);
        const int root = magnitude(add(kSqrt, a));
        const int power =
            choose(compare(VectorOp::kEqual, size, constant(VectorOp::kInfinity)), size, root);
        if (instruction.function == Function::kPowHalf) return power;
        return add(kDivide, constant(VectorOp::kOne), power);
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
  std::vector<Pair> parts_of_;
  std::array<int, VectorOp::kConstantCount> constants_;
  std::vector<VectorOp> ops_;
};

}  // namespace

std::optional<DType> segment_dtype(const FusedProgram& program, const Instruction& instruction) {
  const bool is_function = instruction.opcode == Opcode::kApply;
  const int last = is_function ? arity_of(instruction.function) - 1 : 0;
  const DType operands = program.instructions[instruction.operands[last]].dtype;
  const std::array lanes = {real_dtype(operands), real_dtype(instruction.dtype)};
  const bool has_code = is_function ? has_vector_code(instruction.function, operands)
                                    : has_vector_cast(instruction.dtype, operands);
  if (!has_code || !std::ranges::all_of(lanes, is_vector_dtype)) return std::nullopt;
  return std::ranges::max(lanes);
}

std::vector<VectorOp> to_vector_code(const FusedProgram& program, const Segment& segment,
                                     std::span<const int> slots) {
  return Translator(program, slots).translate(segment);
}

}  // namespace shardtensor::internal::cpu
