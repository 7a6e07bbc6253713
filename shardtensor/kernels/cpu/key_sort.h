#pragma once

// These functions sort unsigned numbers in place, on the calling thread. They use Highway's
// vectorised quicksort if the build has it.

#include <cstdint>
#include <span>

namespace shardtensor::internal::cpu {

/// This is a number of 128 bits, laid out as Highway expects.
struct alignas(16) WideKey {
  friend bool operator<(const WideKey& a, const WideKey& b) {
    return a.high != b.high ? a.high < b.high : a.low < b.low;
  }

  uint64_t low;
  uint64_t high;
};

void sort_keys(std::span<uint32_t> keys);
void sort_keys(std::span<uint64_t> keys);
void sort_keys(std::span<WideKey> keys);

}  // namespace shardtensor::internal::cpu
