#pragma once

// This header computes each `Function` of single elements, on the CPU and in CUDA kernels alike.

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/activation_math.h"
#include "shardtensor/kernels/portable/complex_math.h"
#include "shardtensor/kernels/portable/philox.h"

namespace shardtensor::internal {

template <typename T>
inline constexpr Kind kKindOf = std::is_same_v<T, bool>  ? Kind::kBool
                                : kIsComplex<T>          ? Kind::kComplex
                                : !std::is_integral_v<T> ? Kind::kFloat
                                : std::is_signed_v<T>    ? Kind::kSigned
                                                         : Kind::kUnsigned;

/// Computes a function of integers. Arithmetic wraps, and dividing by 0 gives 0.
template <Function kFunction, typename T>
SHARDTENSOR_FN T of_integer(T a, T b, T c) {
  using enum Function;
  const auto minus = [](T x, T y) {
    return static_cast<T>(static_cast<uint64_t>(x) - static_cast<uint64_t>(y));
  };
  const auto is_negative = [](T x) { return is_less(x, T()); };
  T result = a;
  if constexpr (kFunction == kNegative) result = minus(0, a);
  if constexpr (kFunction == kAbs) result = is_negative(a) ? minus(0, a) : a;
  if constexpr (kFunction == kSign) result = minus(a > 0, is_negative(a));
  if constexpr (kFunction == kInvert) result = static_cast<T>(a ^ static_cast<T>(-1));
  if constexpr (kFunction == kSubtract) result = minus(a, b);
  if constexpr (kFunction == kAnd) result = a & b;
  if constexpr (kFunction == kOr) result = a | b;
  if constexpr (kFunction == kXor) result = a ^ b;
  if constexpr (kFunction == kShiftLeft || kFunction == kShiftRight) {
    if (static_cast<uint64_t>(b) >= 8 * sizeof(T))
      return minus(0, kFunction == kShiftRight && is_negative(a));
    result = kFunction == kShiftLeft ? static_cast<T>(static_cast<uint64_t>(a) << b) : a >> b;
  }
  if constexpr (kFunction == kPhilox) result = philox(a, b, c);
  if constexpr (kFunction == kMultiplyHigh)
    result = static_cast<T>(static_cast<__uint128_t>(a) * b >> 64);
  if constexpr (kFunction == kFloorDivide || kFunction == kRemainder) {
    if (b == 0) return 0;
    // Dividing the lowest integer by -1 would trap.
    if (is_negative(b) && b == static_cast<T>(-1)) return kFunction == kRemainder ? 0 : minus(0, a);
    const bool rounds_up = a % b != 0 && is_negative(a) != is_negative(b);
    result = kFunction == kRemainder ? a % b + (rounds_up ? b : 0) : a / b - (rounds_up ? 1 : 0);
  }
  if constexpr (kFunction == kPow) {
    if (is_negative(b) && a != 1 && a != static_cast<T>(-1)) return 0;
    result = whole_power(a, static_cast<uint64_t>(b), T(1));
  }
  return result;
}

/// Returns the remainder with the sign of `b`, as in Python.
template <typename T>
SHARDTENSOR_FN T floored_remainder(T a, T b) {
  const T rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(T(0), b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T>
SHARDTENSOR_FN T floored_quotient(T a, T b) {
  if (b == 0) return a / b;
  const T rest = std::fmod(a, b);
  const T whole = std::rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? T(1) : T(0));
  return whole == 0 ? std::copysign(T(0), a / b) : whole;
}

template <typename T>
SHARDTENSOR_FN T log_add_exp(T a, T b) {
  // Equal infinities have no difference.
  const T gap = a == b ? 0 : std::abs(a - b);
  return (a > b ? a : b) + std::log1p(std::exp(-gap));
}

/// Returns the neighbour of `a` towards `b` among the values of a dtype that has so many
/// significant bits: 8 for bfloat16, 11 for float16, or those of `T`.
template <typename T>
SHARDTENSOR_FN T next_after(T a, T b, int digits) {
  const T nearest = std::nextafter(a, b);
  if (digits > 11 || a == b || std::isnan(nearest)) return nearest;
  const bool is_bfloat = digits == 8;
  if (std::isinf(a)) return std::copysign(is_bfloat ? T(0x1.fep127) : T(0x1.ffcp15), a);
  // Below a power of two the values are twice as dense, and `nearest` lies on the side that counts.
  const int exponent = std::ilogb(nearest);
  const int least = is_bfloat ? -126 : -14;
  const T step = std::ldexp(T(1), (exponent > least ? exponent : least) + 1 - digits);
  return std::copysign(a < b ? a + step : a - step, nearest);
}

template <Function kFunction, typename T>
SHARDTENSOR_FN T of_real(T a, T b, T c) {
  using enum Function;
  T result = a;
  if constexpr (kFunction == kNegative) result = -a;
  if constexpr (kFunction == kAbs) result = std::abs(a);
  if constexpr (kFunction == kSign)
    result = a == 0 || std::isnan(a) ? a + 0 : std::copysign(T(1), a);
  if constexpr (kFunction == kFloor) result = std::floor(a);
  if constexpr (kFunction == kCeil) result = std::ceil(a);
  if constexpr (kFunction == kTrunc) result = std::trunc(a);
  if constexpr (kFunction == kRound) result = std::rint(a);
  if constexpr (kFunction == kSqrt) result = std::sqrt(a);
  if constexpr (kFunction == kPowHalf) result = std::abs(std::isinf(a) ? a : std::sqrt(a));
  if constexpr (kFunction == kPowMinusHalf) result = 1 / std::abs(std::isinf(a) ? a : std::sqrt(a));
  if constexpr (kFunction == kOneMinusSquare) result = (1 - a) * (1 + a);
  if constexpr (kFunction == kExp) result = std::exp(a);
  if constexpr (kFunction == kExpm1) result = std::expm1(a);
  if constexpr (kFunction == kLog) result = std::log(a);
  if constexpr (kFunction == kLog1p) result = std::log1p(a);
  if constexpr (kFunction == kLog2) result = std::log2(a);
  if constexpr (kFunction == kLog10) result = std::log10(a);
  if constexpr (kFunction == kSin) result = std::sin(a);
  if constexpr (kFunction == kCos) result = std::cos(a);
  if constexpr (kFunction == kTan) result = std::tan(a);
  if constexpr (kFunction == kAsin) result = std::asin(a);
  if constexpr (kFunction == kAcos) result = std::acos(a);
  if constexpr (kFunction == kAtan) result = std::atan(a);
  if constexpr (kFunction == kSinh) result = std::sinh(a);
  if constexpr (kFunction == kCosh) result = std::cosh(a);
  if constexpr (kFunction == kTanh) result = std::tanh(a);
  if constexpr (kFunction == kAsinh) result = std::asinh(a);
  if constexpr (kFunction == kAcosh) result = std::acosh(a);
  if constexpr (kFunction == kAtanh) result = std::atanh(a);
  if constexpr (kFunction == kSigmoid) result = logistic(a);
  if constexpr (kFunction == kErf) result = std::erf(a);
  if constexpr (kFunction == kGelu) result = gelu_of(a);
  if constexpr (kFunction == kGeluSlope) result = gelu_slope(a);
  if constexpr (kFunction == kGeluTanh) result = gelu_tanh_of(a);
  if constexpr (kFunction == kSilu) result = silu_of(a);
  if constexpr (kFunction == kSiluSlope) result = silu_slope(a);
  if constexpr (kFunction == kSoftplus)
    result = (a > 0 ? a : 0) + std::log1p(std::exp(-std::abs(a)));
  if constexpr (kFunction == kBinade)
    result = a == 0 || !std::isfinite(a) ? 1 : std::ldexp(T(1), std::ilogb(a));
  if constexpr (kFunction == kSubtract) result = a - b;
  if constexpr (kFunction == kDivide) result = a / b;
  if constexpr (kFunction == kFloorDivide) result = floored_quotient(a, b);
  if constexpr (kFunction == kRemainder) result = floored_remainder(a, b);
  if constexpr (kFunction == kPow) result = std::pow(a, b);
  if constexpr (kFunction == kAtan2) result = std::atan2(a, b);
  if constexpr (kFunction == kHypot) result = std::hypot(a, b);
  if constexpr (kFunction == kCopySign) result = std::copysign(a, b);
  if constexpr (kFunction == kLogAddExp) result = log_add_exp(a, b);
  if constexpr (kFunction == kGeluTanhGradient) result = gelu_tanh_slope(a) * b;
  if constexpr (kFunction == kNextAfter) result = next_after(a, b, static_cast<int>(c));
  if constexpr (kFunction == kGate) result = a <= 0 ? 0 : b;
  if constexpr (kFunction == kAddMask) result = b < 0 && std::isinf(b) ? b : a + b;
  if constexpr (kFunction == kWeigh) result = b == 0 ? 0 : a * b;
  return result;
}

template <Function kFunction, typename T>
SHARDTENSOR_FN bool holds(T a, T b) {
  using enum Function;
  if constexpr (kFunction == kIsNan) {
    return is_nan(a);
  } else if constexpr (kFunction == kNotEqual) {
    return !holds<kEqual>(a, b);
  } else if constexpr (!kIsComplex<T>) {
    if constexpr (kFunction == kIsFinite) return std::isfinite(a);
    return kFunction == kEqual ? a == b : kFunction == kLess ? a < b : a <= b;
  } else if constexpr (kFunction == kIsFinite || kFunction == kEqual) {
    return holds<kFunction>(a.real, b.real) && holds<kFunction>(a.imag, b.imag);
  } else {
    return is_less(a, b) || (kFunction == kLessEqual && holds<kEqual>(a, b));
  }
}

/// These are the types of a function's first operand and of its result, if the other operands are
/// `T`.
template <Function kFunction, typename T>
using FirstOf = std::conditional_t<kFunction == Function::kWhere, bool, T>;
template <Function kFunction, typename T>
using ResultOf = std::conditional_t<is_predicate(kFunction), bool, T>;

/// Computes a function of single elements. Operands beyond the function's arity are ignored.
template <Function kFunction, typename T>
SHARDTENSOR_FN ResultOf<kFunction, T> evaluate(FirstOf<kFunction, T> a, T b, T c) {
  using enum Function;
  if constexpr (is_predicate(kFunction)) {
    return holds<kFunction>(a, b);
  } else if constexpr (kFunction == kWhere) {
    return a ? b : c;
  } else if constexpr (kFunction == kClip) {
    return combined<ReduceOp::kMin>(combined<ReduceOp::kMax>(a, b), c);
  } else if constexpr (kFunction == kAdd || kFunction == kMultiply) {
    return combined<(kFunction == kAdd ? ReduceOp::kSum : ReduceOp::kProduct)>(a, b);
  } else if constexpr (kFunction == kMinimum || kFunction == kMaximum) {
    return combined<(kFunction == kMinimum ? ReduceOp::kMin : ReduceOp::kMax)>(a, b);
  } else if constexpr (kIsComplex<T>) {
    return of_complex<kFunction>(a, b);
  } else if constexpr (std::is_integral_v<T>) {
    return of_integer<kFunction>(a, b, c);
  } else {
    return of_real<kFunction>(a, b, c);
  }
}

}  // namespace shardtensor::internal
