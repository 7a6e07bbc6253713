#pragma once

// These are the maths functions for use on single numbers inside a kernel. A loop that calls those
// of <cmath> stays scalar, whereas GCC vectorises these. On the CPU they give the same bits as the
// operators of the same names.

#include <cmath>
#include <concepts>
#include <type_traits>

#include "shardtensor/base/host_device.h"

// These list the functions that the library computes, each with its name in <cmath>.
#define SHARDTENSOR_UNARY_CELL_FUNCTIONS(F) \
  F(exp, kExp)                              \
  F(expm1, kExpm1)                          \
  F(log, kLog)                              \
  F(log1p, kLog1p)                          \
  F(sin, kSin)                              \
  F(cos, kCos)                              \
  F(tan, kTan)                              \
  F(asin, kAsin)                            \
  F(acos, kAcos)                            \
  F(atan, kAtan)                            \
  F(tanh, kTanh)

#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
// GCC keeps a square root scalar so that it can set errno. Declaring its built-in functions to have
// no effect lifts that. <cmath> uses others for float and double, which are left as they are.
extern "C" {
__attribute__((const)) decltype(__builtin_sqrtf32) __builtin_sqrtf32;
__attribute__((const)) decltype(__builtin_sqrtf64) __builtin_sqrtf64;
}
#define SHARDTENSOR_SQRT(x) (sizeof(x) == 4 ? __builtin_sqrtf32(float(x)) : __builtin_sqrtf64(x))
#else
#define SHARDTENSOR_SQRT(x) std::sqrt(x)
#endif

// With `simd`, GCC calls forms of a function that take whole vectors, which the library defines.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__CUDACC__)
#define SHARDTENSOR_LANEWISE __attribute__((const, simd("notinbranch")))
#else
#define SHARDTENSOR_LANEWISE __attribute__((const))
#endif

// NOLINTBEGIN(bugprone-macro-parentheses)
#ifdef __CUDA_ARCH__
#define SHARDTENSOR_CELL_CALL(name, ...) return std::name(__VA_ARGS__)
#else
#define SHARDTENSOR_CELL_CALL(name, ...)                       \
  if constexpr (std::is_same_v<T, float>) {                    \
    return internal::shardtensor_##name##_float(__VA_ARGS__);  \
  } else {                                                     \
    return internal::shardtensor_##name##_double(__VA_ARGS__); \
  }
#endif

namespace shardtensor {
namespace internal {

template <typename T>
concept FloatOrDouble = std::same_as<T, float> || std::same_as<T, double>;

extern "C" {
#define SHARDTENSOR_DECLARE(name, function)                                \
  SHARDTENSOR_LANEWISE float shardtensor_##name##_float(float x) noexcept; \
  SHARDTENSOR_LANEWISE double shardtensor_##name##_double(double x) noexcept;
SHARDTENSOR_UNARY_CELL_FUNCTIONS(SHARDTENSOR_DECLARE)
#undef SHARDTENSOR_DECLARE
SHARDTENSOR_LANEWISE float shardtensor_pow_float(float base, float exponent) noexcept;
SHARDTENSOR_LANEWISE double shardtensor_pow_double(double base, double exponent) noexcept;
}

}  // namespace internal

// These are templates, so that a program that says `using namespace shardtensor` still gets the
// functions of <cmath> for its numbers.
#define SHARDTENSOR_DEFINE(name, function)        \
  template <internal::FloatOrDouble T>            \
  SHARDTENSOR_FN SHARDTENSOR_INLINE T name(T x) { \
    SHARDTENSOR_CELL_CALL(name, x);               \
  }
SHARDTENSOR_UNARY_CELL_FUNCTIONS(SHARDTENSOR_DEFINE)
#undef SHARDTENSOR_DEFINE
// NOLINTEND(bugprone-macro-parentheses)

template <internal::FloatOrDouble T>
SHARDTENSOR_FN SHARDTENSOR_INLINE T pow(T base, std::type_identity_t<T> exponent) {
  SHARDTENSOR_CELL_CALL(pow, base, exponent);
}

template <internal::FloatOrDouble T>
SHARDTENSOR_FN SHARDTENSOR_INLINE T sqrt(T x) {
  return static_cast<T>(SHARDTENSOR_SQRT(x));
}

template <internal::FloatOrDouble T>
SHARDTENSOR_FN SHARDTENSOR_INLINE T abs(T x) {
  return std::fabs(x);
}

// NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself.
/// Returns the lesser number, or NaN if either is NaN.
template <internal::FloatOrDouble T>
SHARDTENSOR_FN SHARDTENSOR_INLINE T minimum(T a, std::type_identity_t<T> b) {
  return ((b < a) | (b != b)) ? b : a;
}

/// Returns the greater number, or NaN if either is NaN.
template <internal::FloatOrDouble T>
SHARDTENSOR_FN SHARDTENSOR_INLINE T maximum(T a, std::type_identity_t<T> b) {
  return ((a < b) | (b != b)) ? b : a;
}
// NOLINTEND(misc-redundant-expression)

}  // namespace shardtensor

#undef SHARDTENSOR_CELL_CALL
#undef SHARDTENSOR_LANEWISE
#undef SHARDTENSOR_SQRT
