#pragma once

// These functions work on single complex elements, on the CPU and in CUDA kernels alike.

#include <cmath>
#include <complex>

#ifdef __CUDACC__
#include <cuda/std/complex>
#endif

#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal {

#ifdef __CUDACC__
namespace complex_library = ::cuda::std;
#else
namespace complex_library = std;
#endif

/// Divides by Smith's method, whose intermediate values do not overflow.
template <typename T>
SHARDTENSOR_FN Complex<T> quotient(Complex<T> a, Complex<T> b) {
  if (std::abs(b.real) < std::abs(b.imag)) {
    a = {a.imag, -a.real};
    b = {b.imag, -b.real};
  }
  const T ratio = b.imag / b.real;
  const T scale = b.real + b.imag * ratio;
  const Complex<T> top = {a.real + a.imag * ratio, a.imag - a.real * ratio};
  if (std::isfinite(top.real + top.imag + scale)) return {top.real / scale, top.imag / scale};
  if (b.real == 0 && b.imag == 0) return {a.real / std::abs(b.real), a.imag / std::abs(b.real)};
  // Each of the sums above may be twice as large as its terms.
  const T half = b.real / 2 + b.imag / 2 * ratio;
  return {(a.real / 2 + a.imag / 2 * ratio) / half, (a.imag / 2 - a.real / 2 * ratio) / half};
}

/// Raises `base` to a whole power by repeated squaring.
template <typename T>
SHARDTENSOR_FN T whole_power(T base, uint64_t exponent, T one) {
  T result = one;
  for (; exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result = combined<ReduceOp::kProduct>(result, base);
    base = combined<ReduceOp::kProduct>(base, base);
  }
  return result;
}

template <Function kFunction, typename T>
SHARDTENSOR_FN Complex<T> by_complex_library(Complex<T> a, Complex<T> b) {
  using enum Function;
  using Number = complex_library::complex<T>;
  const Number z(a.real, a.imag);
  Number result;
  if constexpr (kFunction == kSqrt) result = sqrt(z);
  if constexpr (kFunction == kExp) result = exp(z);
  if constexpr (kFunction == kLog) result = log(z);
  if constexpr (kFunction == kLog2) result = log(z) / std::log(T(2));
  if constexpr (kFunction == kLog10) result = log10(z);
  if constexpr (kFunction == kSin) result = sin(z);
  if constexpr (kFunction == kCos) result = cos(z);
  if constexpr (kFunction == kTan) result = tan(z);
  if constexpr (kFunction == kAsin) result = asin(z);
  if constexpr (kFunction == kAcos) result = acos(z);
  if constexpr (kFunction == kAtan) result = atan(z);
  if constexpr (kFunction == kSinh) result = sinh(z);
  if constexpr (kFunction == kCosh) result = cosh(z);
  if constexpr (kFunction == kTanh) result = tanh(z);
  if constexpr (kFunction == kAsinh) result = asinh(z);
  if constexpr (kFunction == kAcosh) result = acosh(z);
  if constexpr (kFunction == kAtanh) result = atanh(z);
  if constexpr (kFunction == kPow) result = exp(Number(b.real, b.imag) * log(z));
  return {result.real(), result.imag()};
}

template <Function kFunction, typename T>
SHARDTENSOR_FN Complex<T> of_complex(Complex<T> a, Complex<T> b) {
  using enum Function;
  const Complex<T> one = {1, 0};
  if constexpr (kFunction == kNegative) {
    return {-a.real, -a.imag};
  } else if constexpr (kFunction == kConj) {
    return {a.real, -a.imag};
  } else if constexpr (kFunction == kOneMinusSquare) {
    return of_complex<kSubtract>(one, combined<ReduceOp::kProduct>(a, a));
  } else if constexpr (kFunction == kSign) {
    T size = std::hypot(a.real, a.imag);
    if (!(size > T(0x1p-120) && size < HUGE_VALF)) {
      if (size == 0) return a;
      // The size of a huge or tiny number may overflow, or lose digits.
      const T factor = size > 1 ? T(0.5) : T(0x1p60);
      a = {a.real * factor, a.imag * factor};
      size = std::hypot(a.real, a.imag);
    }
    return {a.real / size, a.imag / size};
  } else if constexpr (kFunction == kSubtract) {
    return {a.real - b.real, a.imag - b.imag};
  } else if constexpr (kFunction == kDivide) {
    return quotient(a, b);
  } else if constexpr (kFunction == kExpm1) {
    // Far from the imaginary axis nothing cancels, and the library knows the special cases.
    if (!(std::abs(a.real) < 40)) return of_complex<kSubtract>(by_complex_library<kExp>(a, b), one);
    const T sine = std::sin(a.imag / 2);
    return {std::expm1(a.real) * std::cos(a.imag) - 2 * sine * sine,
            std::exp(a.real) * std::sin(a.imag)};
  } else if constexpr (kFunction == kLog1p) {
    const bool is_small = std::hypot(a.real, a.imag) < T(0.5);
    const T size = is_small ? 1 : std::hypot(a.real + 1, a.imag);
    if (std::isinf(size)) return by_complex_library<kLog>(a, b);
    return {is_small ? std::log1p(a.real * (a.real + 2) + a.imag * a.imag) / 2 : std::log(size),
            std::atan2(a.imag, a.real + 1)};
  } else if constexpr (kFunction == kSigmoid) {
    const Complex<T> small =
        by_complex_library<kExp>(a.real < 0 ? a : of_complex<kNegative>(a, b), b);
    return quotient(a.real < 0 ? small : one, Complex<T>{1 + small.real, small.imag});
  } else if constexpr (kFunction == kPow) {
    if (b.imag == 0 && std::abs(b.real) < 100 && b.real == std::trunc(b.real)) {
      const auto exponent = static_cast<uint64_t>(std::abs(b.real));
      const Complex<T> power = whole_power(a, exponent, one);
      if (b.real >= 0) return power;
      return std::isfinite(power.real) && std::isfinite(power.imag)
                 ? quotient(one, power)
                 : whole_power(quotient(one, a), exponent, one);
    }
    if (a.real == 0 && a.imag == 0 && b.real > 0) return {0, 0};
    return by_complex_library<kPow>(a, b);
  } else {
    return by_complex_library<kFunction>(a, b);
  }
}

}  // namespace shardtensor::internal
