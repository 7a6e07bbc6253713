#pragma once

// These are the transfers of a multigrid cycle on a periodic grid of nodes, where coarse node i is
// fine node 2 i.

#include "tools/bench/simulation/padded_grid_by_hand.h"

namespace shardtensor::tools {

/// Sets `coarse` to the full weighting of the 27 nearest fine nodes.
void restrict_by_hand(const PaddedGrid& coarse, const PaddedGrid& fine);
/// Adds the trilinear interpolation of `coarse` to `fine`.
void prolong_by_hand(const PaddedGrid& fine, const PaddedGrid& coarse);

}  // namespace shardtensor::tools
