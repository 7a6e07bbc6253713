#pragma once

// These functions compute activations of single real elements, on the CPU and in CUDA kernels
// alike.

#include <cmath>
#include <numbers>

#include "shardtensor/base/host_device.h"

namespace shardtensor::internal {

template <typename T>
SHARDTENSOR_FN T logistic(T x) {
  const T small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <typename T>
SHARDTENSOR_FN T silu_of(T x) {
  if (!(x < -80)) return x * logistic(x);
  // exp(x) becomes subnormal sooner than the result does, so it is applied in two halves.
  const T root = std::exp(x / 2);
  return root == 0 ? -root : x * root * root;
}

template <typename T>
SHARDTENSOR_FN T silu_slope(T x) {
  return std::isinf(x) ? logistic(x) : logistic(x) * (1 + x * logistic(-x));
}

/// Beyond this, the normal distribution's density and tail are 0 in every dtype.
inline constexpr int kNormalReach = 40;

/// Returns `a * b` minus the nearby `rounded`, to many more bits than they have. The operands are
/// split into floats, whose products are exact doubles, since a call of `fma` takes longer.
SHARDTENSOR_FN inline double error_of_product(double a, double b, double rounded) {
  const double a_high = static_cast<float>(a);
  const double b_high = static_cast<float>(b);
  return (a_high * b_high - rounded) + (a_high * (b - b_high) + (a - a_high) * b);
}

/// The density magnifies an error in x^2 by x^2 / 2, so this corrects for the rounding of the
/// square.
template <typename T>
SHARDTENSOR_FN T normal_density(T x) {
  constexpr auto kPeak = static_cast<T>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  if (std::abs(x) > kNormalReach) return 0;
  const T square = x * x;
  const T factor = kPeak - kPeak / 2 * static_cast<T>(error_of_product(x, x, square));
  return factor * std::exp(-square / 2);
}

/// In the tail, erfc(t) magnifies an error in t by 2 t^2, so this corrects for the rounding of t.
template <typename T>
SHARDTENSOR_FN T normal_cdf(T x) {
  // These two constants add up to 1 / sqrt(2).
  constexpr double kHigh = 0x1.6a09e667f3bcdp-1;
  constexpr double kLow = -4.833646656726457e-17;
  if (std::abs(x) > kNormalReach) return x < 0 ? 0 : 1;
  const auto t = static_cast<T>(-x * kHigh);
  const auto error = static_cast<T>(error_of_product(-x, kHigh, t) - x * kLow);
  const T relative_change = (t + std::abs(t)) * error;
  const T cdf = std::erfc(t) / 2;
  return cdf - cdf * relative_change;
}

template <typename T>
SHARDTENSOR_FN T gelu_of(T x) {
  constexpr T kFarTail = sizeof(T) == 4 ? -12 : -37;
  if (!(x < kFarTail)) return x * normal_cdf(x);
  // The probability becomes subnormal sooner than the result does, so its asymptotic series is
  // used.
  T series = 1;
  for (int odd = 13; odd > 0; odd -= 2) series = 1 - static_cast<T>(odd) / (x * x) * series;
  return -normal_density(x) * series;
}

template <typename T>
SHARDTENSOR_FN T gelu_slope(T x) {
  return std::isinf(x) ? normal_cdf(x) : normal_cdf(x) + x * normal_density(x);
}

// The tanh form of GELU is x / (1 + exp(-z)), with z = sqrt(8 / pi) (x + 0.044715 x^3). The tail
// magnifies an error in z by z, so each coefficient is a sum of two numbers. The first part of the
// linear one is so short that subtracting z / x from it is exact.
inline constexpr double kGeluLinear = 0x1.9884533d436p+0;
inline constexpr double kGeluLinearLow = 1.7885919910836427e-14;
inline constexpr double kGeluCubic = 0x1.2444f2a4d8b4bp-4;
inline constexpr double kGeluCubicLow = -6.175149918155315e-19;

/// Beyond this, exp(-|z|) is 0 in every dtype.
inline constexpr int kGeluTanhReach = 25;

/// Returns `factor` / (1 + exp(|z|)) for a `size` of |x| up to `kGeluTanhReach`.
template <typename T>
SHARDTENSOR_FN T times_gelu_tanh_tail(T factor, double size) {
  const double square = size * size;
  const double cubic = kGeluCubic * square;
  const double ratio = cubic + kGeluLinear;
  const double ratio_error =
      ((kGeluLinear - ratio) + cubic) + error_of_product(kGeluCubic, square, cubic) +
      kGeluCubic * error_of_product(size, size, square) + kGeluCubicLow * square + kGeluLinearLow;
  const auto z = static_cast<T>(size * ratio);
  const auto error = static_cast<T>(error_of_product(size, ratio, z) + size * ratio_error);
  // The exponential becomes subnormal sooner than the result does, so far out it is applied in two
  // parts, of which the second is exp(-32).
  const bool is_far = z > 64;
  const T rough = std::exp(is_far ? 32 - z : -z);
  const T odds = rough - rough * error;
  return is_far ? factor * odds * static_cast<T>(1.2664165549094176e-14)
                : factor * odds / (1 + odds);
}

template <typename T>
SHARDTENSOR_FN T gelu_tanh_of(T x) {
  const T size = std::abs(x);
  const T lost = size > kGeluTanhReach ? 0 : times_gelu_tanh_tail(size, size);
  return std::copysign((x > 0 ? x : 0) - lost, x);
}

template <typename T>
SHARDTENSOR_FN T gelu_tanh_slope(T x) {
  const T size = std::abs(x);
  if (size > kGeluTanhReach) return x < 0 ? 0 : 1;
  const T growth = size * (static_cast<T>(kGeluLinear + kGeluLinearLow) +
                           static_cast<T>(3 * kGeluCubic) * size * size);
  const T on_left = times_gelu_tanh_tail(1 - growth * (1 - times_gelu_tanh_tail(T(1), size)), size);
  return x < 0 ? on_left : 1 - on_left;
}

}  // namespace shardtensor::internal
