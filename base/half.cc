#include "shardtensor/base/half.h"

#include <algorithm>
#include <cmath>

namespace shardtensor {
namespace {

// Rounds straight from the double's bits: going through `float` would round twice.
uint16_t narrow(double value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const uint64_t infinity = uint64_t{0x7fff} >> fraction_bits << fraction_bits;
  const auto bits = std::bit_cast<uint64_t>(value);
  const uint64_t sign = bits >> 63 << 15;
  if (std::isnan(value)) {
    return static_cast<uint16_t>(sign | infinity | uint64_t{1} << (fraction_bits - 1));
  }

  const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + bias;
  const int dropped = 52 - fraction_bits + std::max(1 - exponent, 0);  // More for subnormals.
  if (dropped > 53) return static_cast<uint16_t>(sign);

  const uint64_t one = uint64_t{1} << 52;
  const uint64_t significand = (bits & (one - 1)) | one;
  const uint64_t under_half = (uint64_t{1} << (dropped - 1)) - 1;
  const uint64_t rounded = (significand + under_half + (significand >> dropped & 1)) >> dropped;
  // The leading one, and any carry from rounding, add to the exponent field.
  const uint64_t magnitude =
      (static_cast<uint64_t>(std::max(exponent - 1, 0)) << fraction_bits) + rounded;
  return static_cast<uint16_t>(sign | std::min(magnitude, infinity));
}

}  // namespace

Float16::Float16(double value) : bits(narrow(value, 10)) {}

BFloat16::BFloat16(double value) : bits(narrow(value, 7)) {}

Float16::operator float() const {
  const uint32_t sign = uint32_t{bits} >> 15 << 31;
  const uint32_t exponent = bits >> 10 & 0x1fU;
  const uint32_t fraction = bits & 0x3ffU;
  if (exponent == 0) {
    const float magnitude = static_cast<float>(fraction) * 0x1p-24F;
    return sign != 0 ? -magnitude : magnitude;
  }
  const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
  return std::bit_cast<float>(sign | wide_exponent << 23 | fraction << 13);
}

}  // namespace shardtensor
