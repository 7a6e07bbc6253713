#pragma once

#include <vector>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// Says how one rank fills its ghost cells. Indices count within its *padded* array, which is the
/// owned box with the ghost cells around it. A rank exchanges only with ranks that have its own
/// coordinate on the axes that shard nothing.
struct HaloPlan {
  struct Fill {
    Scalar value;
    Box ghosts;
  };

  Shape padded_shape;
  Box owned;
  /// The owned cells that have no ghost cell within reach which another rank fills.
  Box independent;
  /// The cells that are beyond no `Keep()` edge.
  Box managed;

  /// This fills the ghost cells that are images of owned cells. Its one array is the padded one.
  CommPlan exchange;
  CommPlan
      adjoint;  ///< This is `exchange.reversed()`, which adds those ghost cells to their owners.
  std::vector<Fill> fills;  ///< These are applied in order, and may overlap each other.
};

/// Plans the halo of the rank at `place`. `options` has a width and a boundary for every dimension.
/// The time taken is proportional to the number of the rank's peers.
HaloPlan plan_halo(const Layout& layout, const HaloOptions& options, const Coordinate& place);

}  // namespace shardtensor::internal
