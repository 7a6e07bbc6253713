#pragma once

// Two inputs with different placements may give spectra with the same ones. So a spectrum carries a
// *history*, from which its inverse transform learns where to return. A history affects only
// placements, and never values.

#include <cstdint>
#include <vector>

#include "shardtensor/mesh/shard_spec.h"

namespace shardtensor::internal {

struct TransformHistory {
  struct Entry {
    ShardSpec input;
    bool is_inverse;
    /// This has a bit for each dimension of the transform that no later one has run along.
    uint32_t dims;
    /// This says whether the transform's result has only the low modes. Those are small, so their
    /// placements say nothing about where the field should be, and they keep their history under
    /// any.
    bool gives_low_modes;
  };

  /// The latest transform comes last. There is at least one.
  std::vector<Entry> entries;
};

}  // namespace shardtensor::internal
