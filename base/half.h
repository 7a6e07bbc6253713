#pragma once

#include <cstdint>
#include <cstring>

#include "shardtensor/base/host_device.h"

namespace shardtensor {
namespace internal {

template <typename To, typename From>
SHARDTENSOR_FN To with_bits_of(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

/// Rounds a double to the bits of a half. It works on the double's own bits, since going through
/// `float` would round twice.
SHARDTENSOR_FN inline uint16_t narrow(double value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const uint64_t infinity = uint64_t{0x7fff} >> fraction_bits << fraction_bits;
  const auto bits = with_bits_of<uint64_t>(value);
  const uint64_t sign = bits >> 63 << 15;
  if (bits << 1 > uint64_t{0x7ff} << 53) {  // The value is NaN.
    return static_cast<uint16_t>(sign | infinity | uint64_t{1} << (fraction_bits - 1));
  }

  const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + bias;
  // A subnormal result drops more bits.
  const int dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > 53) return static_cast<uint16_t>(sign);

  const uint64_t one = uint64_t{1} << 52;
  const uint64_t significand = (bits & (one - 1)) | one;
  const uint64_t under_half = (uint64_t{1} << (dropped - 1)) - 1;
  const uint64_t rounded = (significand + under_half + (significand >> dropped & 1)) >> dropped;
  // The leading one, and any carry from rounding, add to the exponent field.
  const uint64_t magnitude =
      (static_cast<uint64_t>(exponent < 1 ? 0 : exponent - 1) << fraction_bits) + rounded;
  return static_cast<uint16_t>(sign | (magnitude < infinity ? magnitude : infinity));
}

}  // namespace internal

/// `Float16` is IEEE 754 binary16. It only stores values, and converts to `float` for arithmetic.
struct Float16 {
  Float16() = default;
  /// Rounds to nearest, ties to even.
  SHARDTENSOR_FN explicit Float16(double value) : bits(internal::narrow(value, 10)) {}

  // NOLINTNEXTLINE(google-explicit-constructor): widening is exact.
  SHARDTENSOR_FN operator float() const {
    const uint32_t sign = uint32_t{bits} >> 15 << 31;
    const uint32_t exponent = bits >> 10 & 0x1fU;
    const uint32_t fraction = bits & 0x3ffU;
    if (exponent == 0) {
      const float magnitude = static_cast<float>(fraction) * 0x1p-24F;
      return sign != 0 ? -magnitude : magnitude;
    }
    const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
    return internal::with_bits_of<float>(sign | wide_exponent << 23 | fraction << 13);
  }

  uint16_t bits = 0;
};

/// `BFloat16` is the upper half of a `float`. It only stores values, and converts to `float` for
/// arithmetic.
struct BFloat16 {
  BFloat16() = default;
  /// Rounds to nearest, ties to even.
  SHARDTENSOR_FN explicit BFloat16(double value) : bits(internal::narrow(value, 7)) {}

  // NOLINTNEXTLINE(google-explicit-constructor): widening is exact.
  SHARDTENSOR_FN operator float() const {
    return internal::with_bits_of<float>(uint32_t{bits} << 16);
  }

  uint16_t bits = 0;
};

}  // namespace shardtensor
