#pragma once

#include <bit>
#include <cstdint>

namespace shardtensor::internal {

/// A running 64-bit hash that is the same in every process. Abseil's and the standard library's
/// promise no such thing, and ranks compare these values.
class Hash {
 public:
  template <typename Integer>
  constexpr Hash& add(Integer value) {
    // The SplitMix64 finaliser.
    uint64_t x = (state_ ^ static_cast<uint64_t>(value)) + 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    state_ = x ^ (x >> 31);
    return *this;
  }

  template <typename Range>
  constexpr Hash& add_all(const Range& values) {
    add(values.size());
    for (const auto value : values) add(value);
    return *this;
  }

  constexpr uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 0;
};

/// Combines two values that are hashes already, which needs less mixing than `Hash::add` does. The
/// order matters.
constexpr uint64_t combine_hashes(uint64_t first, uint64_t second) {
  return std::rotl(first * 0x9e3779b97f4a7c15, 29) + second;
}

}  // namespace shardtensor::internal
