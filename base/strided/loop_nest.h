#pragma once

#include <cstdint>
#include <cstdlib>
#include <span>
#include <utility>

#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

inline constexpr int kMaxLoopOperands = 4;

/// A loop steps through several regions at once, which are its operands. Steps are in bytes.
template <int kOperands = kMaxLoopOperands>
struct Loop {
  // In a loop over a pair of regions, the target comes first.
  constexpr int64_t to_step() const { return steps[0]; }
  constexpr int64_t from_step() const { return steps[1]; }

  int64_t extent;
  int64_t steps[kOperands];
};

/// A nest lists loops from the innermost outwards. It has room for one more than a shape needs.
template <int kOperands = kMaxLoopOperands>
struct LoopNest {
  Loop<kOperands> loops[kMaxDims + 1];
  int count;
};

/// Returns the fewest loops that cover regions of one shape, in the order that suits the memory of
/// `operands[leader]`. No loop has the extent 1, and the steps of missing operands are 0.
LoopNest<> loop_nest(std::span<const Region> operands, int leader);

/// Returns the same loops for a pair that `to` leads. This form copies no region, and so is quick
/// enough for small copies.
LoopNest<2> loop_nest(const Region& to, const Region& from);

/// If some operand is densest along another loop than the innermost, makes that loop the second
/// and returns true.
template <int kOperands>
bool pair_transposed_loops(LoopNest<kOperands>& nest) {
  for (int operand = 0; operand < kOperands; ++operand) {
    int densest = 0;
    for (int loop = 1; loop < nest.count; ++loop) {
      const int64_t step = std::abs(nest.loops[loop].steps[operand]);
      if (step != 0 && step < std::abs(nest.loops[densest].steps[operand])) densest = loop;
    }
    if (densest == 0) continue;
    std::swap(nest.loops[1], nest.loops[densest]);
    return true;
  }
  return false;
}

}  // namespace shardtensor::internal
