#pragma once

#include <cstdint>

#include "shardtensor/base/host_device.h"

namespace shardtensor::internal {

inline constexpr uint32_t kPhiloxRounds = 10;
/// Each round multiplies two words by these factors, and adds these steps to the words of the key.
inline constexpr uint64_t kPhiloxFirstFactor = 0xD2511F53;
inline constexpr uint64_t kPhiloxSecondFactor = 0xCD9E8D57;
inline constexpr uint32_t kPhiloxFirstStep = 0x9E3779B9;
inline constexpr uint32_t kPhiloxSecondStep = 0xBB67AE85;

/// Returns the first 64 bits of Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random
/// numbers: as easy as 1, 2, 3" (2011). The counter is `index` and then `call`, and the key is
/// `seed`. In each of them and in the result, the lower 32-bit word comes first.
SHARDTENSOR_FN inline uint64_t philox(uint64_t index, uint64_t call, uint64_t seed) {
  const auto low = [](uint64_t words) { return static_cast<uint32_t>(words); };
  const auto high = [](uint64_t words) { return static_cast<uint32_t>(words >> 32); };
  uint32_t x0 = low(index);
  uint32_t x1 = high(index);
  uint32_t x2 = low(call);
  uint32_t x3 = high(call);
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = kPhiloxFirstFactor * x0;
    const uint64_t second = kPhiloxSecondFactor * x2;
    x0 = high(second) ^ x1 ^ (low(seed) + round * kPhiloxFirstStep);
    x1 = low(second);
    x2 = high(first) ^ x3 ^ (high(seed) + round * kPhiloxSecondStep);
    x3 = low(first);
  }
  return uint64_t{x1} << 32 | x0;
}

}  // namespace shardtensor::internal
