#pragma once

// Halves are summed and computed as floats, so conversions between the two are frequent. These
// functions give the same bits as the types' own conversions, but have no branches, and so are
// vectorised. They serve the CPU and CUDA kernels alike.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "shardtensor/base/half.h"

namespace shardtensor::internal {

/// This is the difference between the exponent biases of float and Float16, placed in a float's
/// bits.
inline constexpr int32_t kFloat16BiasGap = (127 - 15) << 23;

SHARDTENSOR_FN inline uint32_t select_bits(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

SHARDTENSOR_FN inline float half_to_float(BFloat16 value) { return value; }

SHARDTENSOR_FN inline float half_to_float(Float16 value) {
  const int32_t magnitude = value.bits & 0x7fff;
  const uint32_t normal =
      (magnitude << 13) + kFloat16BiasGap + select_bits(magnitude >= 0x7c00, kFloat16BiasGap, 0);
  const auto subnormal = with_bits_of<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return with_bits_of<float>((value.bits & 0x8000U) << 16 |
                             select_bits(magnitude < 0x400, subnormal, normal));
}

/// Rounds to nearest, ties to even. A NaN keeps only its sign.
template <typename Half>
SHARDTENSOR_FN Half float_to_half(float value) {
  Half half;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    const auto bits = with_bits_of<uint32_t>(value);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    const uint32_t nan = (bits & 0x80000000) | 0x7fc00000;
    half.bits = static_cast<uint16_t>(select_bits(std::isnan(value), nan, rounded) >> 16);
  } else {
    const float size = std::abs(value);
    const auto bits = with_bits_of<uint32_t>(size);
    const uint32_t normal = (bits - kFloat16BiasGap + 0xfff + (bits >> 13 & 1)) >> 13;
    // Floats from 0.5 to 1 are as far apart as subnormal halves are, so the addition rounds.
    const uint32_t subnormal = with_bits_of<uint32_t>(size + 0.5F) - with_bits_of<uint32_t>(0.5F);
    const uint32_t magnitude =
        select_bits(size < 0x1p16F, select_bits(size < 0x1p-14F, subnormal, normal),
                    select_bits(std::isnan(value), 0x7e00, 0x7c00));
    half.bits = static_cast<uint16_t>((with_bits_of<uint32_t>(value) >> 16 & 0x8000) | magnitude);
  }
  return half;
}

}  // namespace shardtensor::internal
