// Arithmetic, choices and logic.

#include <cmath>

#include "shardtensor/core/guards.h"
#include "shardtensor/ops/elementwise/pointwise.h"

namespace shardtensor {

using namespace internal;

namespace {

ShardTensor flat(const GradArgs& p) { return where(false, p.g, 0); }

ShardTensor rounded(const char* name, Function function, const ShardTensor& x,
                    const ShardTensor& out) {
  const OperatorCall call(name, x);
  if (!is_inexact(x.dtype())) return stored(clone(x), out);
  return Pointwise{name, function, {}, {}, flat}(x, out);
}

template <bool kIsMaximum>
ShardTensor share_of_extreme(const GradArgs& p) {
  const bool is_greater_chosen = kIsMaximum == (p.input == 0);
  return where(is_greater_chosen ? p.a < p.b : p.a > p.b, 0, where(p.a == p.b, p.g / 2, p.g));
}

std::optional<DType> dtype_of_tensor(const Operand& operand) {
  if (const ShardTensor* tensor = operand.sharded())
    return tensor->defined() ? std::optional(tensor->dtype()) : std::nullopt;
  return operand.plain() != nullptr ? std::optional(operand.plain()->dtype()) : std::nullopt;
}

// No dtype holds both uint64 and a signed one, so there the sign is looked at first.
ShardTensor compare(const char* name, Function function, const Operand& a, const Operand& b,
                    const ShardTensor& out) {
  const Pointwise op = {name, function, Exact::kCompared};
  const DType left = dtype_of_tensor(a).value_or(DType::kBool);
  const DType right = dtype_of_tensor(b).value_or(DType::kBool);
  if (std::max(left, right) != DType::kUInt64 || kind_of(std::min(left, right)) != Kind::kSigned)
    return op({&a, &b}, out);
  const std::vector<ShardTensor> pair = on_one_mesh(name, Operands{a, b});
  const OperatorCall call(name, pair);
  const bool is_left_signed = left != DType::kUInt64;
  const bool if_negative =
      function == Function::kNotEqual || (function != Function::kEqual && is_left_signed);
  const Operand x = converted_to(pair[0], DType::kUInt64);
  const Operand y = converted_to(pair[1], DType::kUInt64);
  return where(pair[is_left_signed ? 0 : 1] < 0, if_negative, op({&x, &y}), out);
}

ShardTensor logic(const char* name, Function function, const Operand& a, const Operand& b,
                  const ShardTensor& out) {
  const auto truth = [](const Operand& x) {
    return x.number() != nullptr ? Operand(x.number()->to<std::complex<double>>("") != 0.0) : x;
  };
  const std::vector<ShardTensor> pair = on_one_mesh(name, Operands{truth(a), truth(b)});
  const OperatorCall call(name, pair);
  const Operand x = converted_to(pair[0], DType::kBool);
  const Operand y = converted_to(pair[1], DType::kBool);
  return Pointwise{name, function}({&x, &y}, out);
}

}  // namespace

ShardTensor add(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{
      "add", Function::kAdd, {}, {}, [](const GradArgs& p) { return p.g; }, /*is_linear=*/true}({&a, &b}, out);
}

ShardTensor subtract(const Operand& a, const Operand& b, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) { return p.input == 0 ? p.g : -p.g; };
  return Pointwise{"subtract", Function::kSubtract, {}, {}, derivative, /*is_linear=*/true}(
      {&a, &b}, out);
}

ShardTensor negative(const ShardTensor& x, const ShardTensor& out) {
  return Pointwise{
      "negative",        Function::kNegative, {}, {}, [](const GradArgs& p) { return -p.g; },
      /*is_linear=*/true}(x, out);
}

ShardTensor multiply(const Operand& a, const Operand& b, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) { return p.mul_conj(p.input == 0 ? p.b : p.a); };
  return Pointwise{"multiply", Function::kMultiply, {}, {kKeepB, kKeepA}, derivative}({&a, &b},
                                                                                      out);
}

ShardTensor divide(const Operand& a, const Operand& b, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    return p.input == 0 ? p.div_conj(p.b) : -p.mul_conj(p.a / p.b / p.b);
  };
  return Pointwise{
      "divide", Function::kDivide, Exact::kFloat64, {kKeepB, kKeepA | kKeepB}, derivative}({&a, &b},
                                                                                           out);
}

ShardTensor floor_divide(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{"floor_divide", Function::kFloorDivide, Exact::kBoolAsInt8, {}, flat}({&a, &b},
                                                                                         out);
}

ShardTensor remainder(const Operand& a, const Operand& b, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    return p.input == 0 ? p.g : -p.g * floor_divide(p.a, p.b);
  };
  return Pointwise{
      "remainder", Function::kRemainder, Exact::kBoolAsInt8, {0, kKeepA | kKeepB}, derivative}(
      {&a, &b}, out);
}

ShardTensor pow(const Operand& base, const Operand& exponent, const ShardTensor& out) {
  const Scalar* number = exponent.number();
  if (const ShardTensor* x = base.sharded();
      x != nullptr && number != nullptr && !is_complex(number->dtype())) {
    const OperatorCall call("pow", *x);
    const auto power = number->to<double>("pow");
    if (power < 0 && !is_inexact(x->dtype()) && !is_inexact(number->dtype())) {
      throw_invalid_argument("integers have no power %s, so convert them with astype",
                             to_string(*number));
    }
    if (is_inexact(x->dtype())) {
      if (power == 1) return stored(clone(*x), out);
      if (power == 2) return multiply(base, base, out);
      if (power == 0.5 && is_complex(x->dtype())) return sqrt(*x, out);
      if (power == 0.5) {
        const auto derivative = [](const GradArgs& p) { return p.div_conj(2 * p.y); };
        return Pointwise{.name = "pow",
                         .function = Function::kPowHalf,
                         .keeps = {kKeepY},
                         .derivative = derivative}(*x, out);
      }
      if (power == -1) return divide(1, base, out);
    }
  }
  const auto derivative = [](const GradArgs& p) {
    if (p.input == 0) return where(p.b == 0, 0, p.mul_conj(p.b * pow(p.a, p.b - 1)));
    return where((p.a == 0) & (p.b >= 0), 0, p.mul_conj(pow(p.a, p.b) * log(p.a)));
  };
  return Pointwise{
      "pow", Function::kPow, Exact::kBoolAsInt8, {kKeepA | kKeepB, kKeepA | kKeepB}, derivative}(
      {&base, &exponent}, out);
}

ShardTensor sign(const ShardTensor& x, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    if (!is_complex(p.a.dtype())) return flat(p);
    // Only the part of the gradient across the ray counts.
    const ShardTensor ray = sign(p.a);
    return where(p.a == 0, 0, (p.g - ray * real(p.mul_conj(ray))) / abs(p.a));
  };
  return Pointwise{"sign", Function::kSign, {}, {kKeepA}, derivative}(x, out);
}

ShardTensor floor(const ShardTensor& x, const ShardTensor& out) {
  return rounded("floor", Function::kFloor, x, out);
}

ShardTensor ceil(const ShardTensor& x, const ShardTensor& out) {
  return rounded("ceil", Function::kCeil, x, out);
}

ShardTensor trunc(const ShardTensor& x, const ShardTensor& out) {
  return rounded("trunc", Function::kTrunc, x, out);
}

ShardTensor round(const ShardTensor& x, const ShardTensor& out) {
  return rounded("round", Function::kRound, x, out);
}

ShardTensor minimum(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{"minimum",
                   Function::kMinimum,
                   {},
                   {kKeepA | kKeepB, kKeepA | kKeepB},
                   share_of_extreme<false>}({&a, &b}, out);
}

ShardTensor maximum(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{"maximum",
                   Function::kMaximum,
                   {},
                   {kKeepA | kKeepB, kKeepA | kKeepB},
                   share_of_extreme<true>}({&a, &b}, out);
}

ShardTensor relu(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("relu", x);
  if (is_complex(x.dtype()))
    throw_invalid_argument("it is not defined for %s", to_string(x.dtype()));
  const Operand input = x;
  const Operand zero = false;
  const auto derivative = [](const GradArgs& p) {
    const Operand result = p.y;
    const Operand gradient = p.g;
    return Pointwise{"relu", Function::kGate}({&result, &gradient});
  };
  return Pointwise{"relu", Function::kMaximum, {}, {kKeepY}, derivative}({&input, &zero}, out);
}

// At a bound, the gradient goes to `x`.
ShardTensor clip(const Operand& x, const std::optional<Operand>& low,
                 const std::optional<Operand>& high, const ShardTensor& out) {
  constexpr int kAll = kKeepA | kKeepB | kKeepC;
  if (low && high) {
    const auto derivative = [](const GradArgs& p) {
      const ShardTensor is_high = maximum(p.a, p.b) > p.c;
      return where(p.input == 2 ? is_high : ~is_high & (p.input == 0 ? p.a >= p.b : p.a < p.b), p.g,
                   0);
    };
    return Pointwise{"clip", Function::kClip, {}, {kAll, kAll, kAll}, derivative}(
        {&x, &*low, &*high}, out);
  }
  const auto derivative = [](const GradArgs& p) {
    return where(p.input == 0 ? p.a == p.y : p.a != p.y, p.g, 0);
  };
  const Operand& bound = low ? *low : high ? *high : x;
  return Pointwise{"clip",
                   low ? Function::kMaximum : Function::kMinimum,
                   {},
                   {kKeepA | kKeepY, kKeepA | kKeepY},
                   derivative}({&x, &bound}, out);
}

ShardTensor where(const Operand& condition, const Operand& a, const Operand& b,
                  const ShardTensor& out) {
  const ShardTensor* tensor = condition.sharded();
  if (dtype_of_tensor(condition).value_or(DType::kBool) != DType::kBool) {
    const ShardTensor values =
        tensor != nullptr ? *tensor
                          : on_mesh("where", condition, mesh_among("where", std::array{&a, &b}));
    return where(astype(values, DType::kBool), a, b, out);
  }
  const auto derivative = [](const GradArgs& p) {
    return p.input == 1 ? where(p.a, p.g, 0) : where(p.a, 0, p.g);
  };
  return Pointwise{"where", Function::kWhere, {}, {0, kKeepA, kKeepA}, derivative}(
      {&condition, &a, &b}, out);
}

ShardTensor equal(const Operand& a, const Operand& b, const ShardTensor& out) {
  return compare("equal", Function::kEqual, a, b, out);
}

ShardTensor not_equal(const Operand& a, const Operand& b, const ShardTensor& out) {
  return compare("not_equal", Function::kNotEqual, a, b, out);
}

ShardTensor less(const Operand& a, const Operand& b, const ShardTensor& out) {
  return compare("less", Function::kLess, a, b, out);
}

ShardTensor less_equal(const Operand& a, const Operand& b, const ShardTensor& out) {
  return compare("less_equal", Function::kLessEqual, a, b, out);
}

ShardTensor greater(const Operand& a, const Operand& b, const ShardTensor& out) {
  return compare("greater", Function::kLess, b, a, out);
}

ShardTensor greater_equal(const Operand& a, const Operand& b, const ShardTensor& out) {
  return compare("greater_equal", Function::kLessEqual, b, a, out);
}

ShardTensor logical_and(const Operand& a, const Operand& b, const ShardTensor& out) {
  return logic("logical_and", Function::kAnd, a, b, out);
}

ShardTensor logical_or(const Operand& a, const Operand& b, const ShardTensor& out) {
  return logic("logical_or", Function::kOr, a, b, out);
}

ShardTensor logical_xor(const Operand& a, const Operand& b, const ShardTensor& out) {
  return logic("logical_xor", Function::kXor, a, b, out);
}

ShardTensor logical_not(const ShardTensor& x, const ShardTensor& out) {
  return compare("logical_not", Function::kEqual, x, false, out);
}

ShardTensor isfinite(const ShardTensor& x, const ShardTensor& out) {
  return Pointwise{"isfinite", Function::kIsFinite, Exact::kFloat64}(x, out);
}

ShardTensor isnan(const ShardTensor& x, const ShardTensor& out) {
  return Pointwise{"isnan", Function::kIsNan, Exact::kFloat64}(x, out);
}

ShardTensor bitwise_and(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{"bitwise_and", Function::kAnd}({&a, &b}, out);
}

ShardTensor bitwise_or(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{"bitwise_or", Function::kOr}({&a, &b}, out);
}

ShardTensor bitwise_xor(const Operand& a, const Operand& b, const ShardTensor& out) {
  return Pointwise{"bitwise_xor", Function::kXor}({&a, &b}, out);
}

ShardTensor invert(const ShardTensor& x, const ShardTensor& out) {
  return Pointwise{"invert", Function::kInvert}(x, out);
}

}  // namespace shardtensor
