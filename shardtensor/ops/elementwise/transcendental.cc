// This file defines roots, exponentials and trigonometric functions.

#include <numbers>

#include "shardtensor/ops/elementwise/elementwise_operator.h"

namespace shardtensor {

using namespace internal;

namespace {

// Returns 1 - x^2. For a real `x`, nothing cancels near 1.
ShardTensor one_minus_square(const ShardTensor& x) {
  return smooth(operation(), Function::kOneMinusSquare, kSaveA,
                [](const GradArgs& p) { return p.mul_conj(-2 * p.a); })(x);
}

}  // namespace

ShardTensor sqrt(const ShardTensor& x, const ShardTensor& out) {
  return smooth("sqrt", Function::kSqrt, kSaveY,
                [](const GradArgs& p) { return p.div_conj(2 * p.y); })(x, out);
}

ShardTensor exp(const ShardTensor& x, const ShardTensor& out) {
  return smooth("exp", Function::kExp, kSaveY, [](const GradArgs& p) { return p.mul_conj(p.y); })(
      x, out);
}

ShardTensor expm1(const ShardTensor& x, const ShardTensor& out) {
  return smooth("expm1", Function::kExpm1, kSaveY,
                [](const GradArgs& p) { return p.mul_conj(p.y + 1); })(x, out);
}

ShardTensor log(const ShardTensor& x, const ShardTensor& out) {
  return smooth("log", Function::kLog, kSaveA, [](const GradArgs& p) { return p.div_conj(p.a); })(
      x, out);
}

ShardTensor log1p(const ShardTensor& x, const ShardTensor& out) {
  return smooth("log1p", Function::kLog1p, kSaveA,
                [](const GradArgs& p) { return p.div_conj(p.a + 1); })(x, out);
}

ShardTensor log2(const ShardTensor& x, const ShardTensor& out) {
  return smooth("log2", Function::kLog2, kSaveA,
                [](const GradArgs& p) { return p.div_conj(p.a * std::numbers::ln2); })(x, out);
}

ShardTensor log10(const ShardTensor& x, const ShardTensor& out) {
  return smooth("log10", Function::kLog10, kSaveA,
                [](const GradArgs& p) { return p.div_conj(p.a * std::numbers::ln10); })(x, out);
}

ShardTensor sin(const ShardTensor& x, const ShardTensor& out) {
  return smooth("sin", Function::kSin, kSaveA,
                [](const GradArgs& p) { return p.mul_conj(cos(p.a)); })(x, out);
}

ShardTensor cos(const ShardTensor& x, const ShardTensor& out) {
  return smooth("cos", Function::kCos, kSaveA,
                [](const GradArgs& p) { return -p.mul_conj(sin(p.a)); })(x, out);
}

ShardTensor tan(const ShardTensor& x, const ShardTensor& out) {
  return smooth("tan", Function::kTan, kSaveY,
                [](const GradArgs& p) { return p.mul_conj(1 + p.y * p.y); })(x, out);
}

ShardTensor asin(const ShardTensor& x, const ShardTensor& out) {
  return smooth("asin", Function::kAsin, kSaveA,
                [](const GradArgs& p) { return p.div_conj(sqrt(one_minus_square(p.a))); })(x, out);
}

ShardTensor acos(const ShardTensor& x, const ShardTensor& out) {
  return smooth("acos", Function::kAcos, kSaveA,
                [](const GradArgs& p) { return -p.div_conj(sqrt(one_minus_square(p.a))); })(x, out);
}

ShardTensor atan(const ShardTensor& x, const ShardTensor& out) {
  return smooth("atan", Function::kAtan, kSaveA,
                [](const GradArgs& p) { return p.div_conj(1 + p.a * p.a); })(x, out);
}

ShardTensor sinh(const ShardTensor& x, const ShardTensor& out) {
  return smooth("sinh", Function::kSinh, kSaveA,
                [](const GradArgs& p) { return p.mul_conj(cosh(p.a)); })(x, out);
}

ShardTensor cosh(const ShardTensor& x, const ShardTensor& out) {
  return smooth("cosh", Function::kCosh, kSaveA,
                [](const GradArgs& p) { return p.mul_conj(sinh(p.a)); })(x, out);
}

ShardTensor tanh(const ShardTensor& x, const ShardTensor& out) {
  return smooth("tanh", Function::kTanh, kSaveY,
                [](const GradArgs& p) { return p.mul_conj(one_minus_square(p.y)); })(x, out);
}

ShardTensor asinh(const ShardTensor& x, const ShardTensor& out) {
  // The cosh of a large result magnifies its rounding, but follows the complex branch cuts.
  const auto derivative = [](const GradArgs& p) {
    if (p.y.defined()) return p.div_conj(cosh(p.y));
    // The square must not overflow, nor come from `abs`, whose kink would spoil higher derivatives.
    const ShardTensor size = abs(p.a);
    const ShardTensor near = clip(p.a, -0x1p30, 0x1p30);
    return p.div_conj(where(size > 0x1p30, size, sqrt(near * near + 1)));
  };
  const int saves = x.defined() && is_complex(x.dtype()) ? kSaveY : kSaveA;
  return smooth("asinh", Function::kAsinh, saves, derivative)(x, out);
}

ShardTensor acosh(const ShardTensor& x, const ShardTensor& out) {
  return smooth("acosh", Function::kAcosh, kSaveA, [](const GradArgs& p) {
    return p.div_conj(sqrt(p.a - 1) * sqrt(p.a + 1));
  })(x, out);
}

ShardTensor atanh(const ShardTensor& x, const ShardTensor& out) {
  return smooth("atanh", Function::kAtanh, kSaveA,
                [](const GradArgs& p) { return p.div_conj(one_minus_square(p.a)); })(x, out);
}

ShardTensor sigmoid(const ShardTensor& x, const ShardTensor& out) {
  return smooth("sigmoid", Function::kSigmoid, kSaveY,
                [](const GradArgs& p) { return p.mul_conj(p.y * (1 - p.y)); })(x, out);
}

// At the origin, the gradients of `atan2` and `hypot` are 0.

ShardTensor atan2(const Operand& y, const Operand& x, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    const ShardTensor length = hypot(p.a, p.b);
    return where(length == 0, 0, p.mul_conj((p.input == 0 ? p.b : -p.a) / length / length));
  };
  return smooth("atan2", Function::kAtan2, kSaveA | kSaveB, derivative)({&y, &x}, out);
}

ShardTensor hypot(const Operand& a, const Operand& b, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    return where(p.y == 0, 0, p.mul_conj((p.input == 0 ? p.a : p.b) / p.y));
  };
  return smooth("hypot", Function::kHypot, kSaveA | kSaveB | kSaveY, derivative)({&a, &b}, out);
}

ShardTensor logaddexp(const Operand& a, const Operand& b, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    // Equal infinities have no difference, and share the gradient as other ties do.
    const ShardTensor lead = p.input == 0 ? p.a - p.b : p.b - p.a;
    return p.g * sigmoid(where((p.a == p.b) & isnan(lead), 0, lead));
  };
  return smooth("logaddexp", Function::kLogAddExp, kSaveA | kSaveB, derivative)({&a, &b}, out);
}

ShardTensor erf(const ShardTensor& x, const ShardTensor& out) {
  const auto derivative = [](const GradArgs& p) {
    return p.mul_conj(2 * std::numbers::inv_sqrtpi * exp(-p.a * p.a));
  };
  return smooth("erf", Function::kErf, kSaveA, derivative)(x, out);
}

}  // namespace shardtensor
