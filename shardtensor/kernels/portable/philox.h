#pragma once

#include <cstdint>

#include "shardtensor/base/host_device.h"

namespace shardtensor::internal {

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
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x0;
    const uint64_t second = uint64_t{0xCD9E8D57} * x2;
    x0 = high(second) ^ x1 ^ (low(seed) + round * 0x9E3779B9U);
    x1 = low(second);
    x2 = high(first) ^ x3 ^ (high(seed) + round * 0xBB67AE85U);
    x3 = low(first);
  }
  return uint64_t{x1} << 32 | x0;
}

}  // namespace shardtensor::internal
