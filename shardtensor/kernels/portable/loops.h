#pragma once

#include <cstdint>
#include <span>

#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

inline constexpr int kMostSides = 4;

/// One loop over several regions, its *sides*. Steps are in bytes.
struct JointLoop {
  int64_t extent;
  int64_t steps[kMostSides];
};

/// Innermost first.
struct JointLoops {
  JointLoop loops[kMaxDims];
  int count;
};

/// The fewest loops that cover regions of one shape, in the order that suits the memory of
/// `sides[leader]`. None has the extent 1.
JointLoops joint_loops(std::span<const Region> sides, int leader);

}  // namespace shardtensor::internal
