#pragma once

#include <bit>
#include <cstdint>

namespace shardtensor {

/// IEEE 754 binary16. A storage type: it converts to `float` for arithmetic.
struct Float16 {
  Float16() = default;
  /// Rounds to nearest, ties to even.
  explicit Float16(double value);
  operator float() const;  // NOLINT(google-explicit-constructor): widening is exact.

  uint16_t bits = 0;
};

/// The upper half of a `float`. A storage type: it converts to `float` for arithmetic.
struct BFloat16 {
  BFloat16() = default;
  /// Rounds to nearest, ties to even.
  explicit BFloat16(double value);
  // NOLINTNEXTLINE(google-explicit-constructor): widening is exact.
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits = 0;
};

}  // namespace shardtensor
