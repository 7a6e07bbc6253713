#pragma once

#include <cstdint>

namespace shardtensor {

/// This struct holds the whole state of a `Generator`.
struct RandomState {
  uint64_t seed = 0;
  /// This many tensors have been drawn since seeding.
  uint64_t calls = 0;

  friend bool operator==(const RandomState&, const RandomState&) = default;
};

}  // namespace shardtensor
