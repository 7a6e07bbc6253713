#pragma once

#include <vector>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// How one rank fills its ghost cells. Indices count within its *padded* array: the owned box with
/// the ghost cells around it. Ranks exchange only with those at their own place on unsharded axes.
struct HaloPlan {
  struct Send {
    int peer;
    SourceCells owned;
  };

  struct Receive {
    int peer;
    Box ghosts;
  };

  struct Copy {
    SourceCells owned;
    Box ghosts;
  };

  struct Fill {
    Scalar value;
    Box ghosts;
  };

  Shape padded_shape;
  Box owned;
  /// The owned cells whose ghost neighbours, if any, all come from this rank.
  Box independent;
  /// The cells that are beyond no `Keep()` edge.
  Box managed;

  std::vector<Send> sends;
  std::vector<Receive> receives;
  std::vector<Copy> copies;
  std::vector<Fill> fills;  ///< In order; they may overlap each other.
};

/// `options` has a width and a boundary for every dimension. Takes time in proportion to the
/// rank's peers.
HaloPlan plan_halo(const Layout& layout, const HaloOptions& options, const Coordinate& place);

}  // namespace shardtensor::internal
