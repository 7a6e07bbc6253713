#pragma once

#include <cstdint>

namespace shardtensor::internal {

/// A fingerprint holds hashes of how tensors are laid out, for ranks to compare. `whole` decides
/// whether the ranks agree, and the short hashes tell what they disagree on.
struct Fingerprint {
  uint32_t shape = 0;
  uint16_t placements = 0;
  uint16_t cuts = 0;
  uint64_t whole = 0;

  /// Mixes in the next tensor's fingerprint. The values are hashes already, so little mixing is
  /// needed.
  Fingerprint& add(const Fingerprint& next) {
    shape = shape * 0x9e3779b1U + next.shape;
    placements = static_cast<uint16_t>(placements * 0x9e37U + next.placements);
    cuts = static_cast<uint16_t>(cuts * 0x9e37U + next.cuts);
    whole = whole * 0x9e3779b97f4a7c15 + next.whole;
    return *this;
  }

  friend bool operator==(const Fingerprint&, const Fingerprint&) = default;
};

}  // namespace shardtensor::internal
