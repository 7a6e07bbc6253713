#pragma once

#include <optional>
#include <vector>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// How one rank gets a box of positions of a tensor, which may reach over any ranks and beyond the
/// ends. Ranks exchange only with those at their own place on unsharded axes.
struct WindowPlan {
  struct Patch {
    int peer;
    /// Global, as the rank that wants them counts.
    Box positions;
    /// Within the owner's part, if that is this rank.
    SourceCells cells;
  };

  /// From the rank itself too. Nothing covers the positions beyond a constant edge.
  std::vector<Patch> wanted;
  std::vector<Patch> served;
  /// Whether any rank might send to another.
  bool communicates = false;
};

/// `ranges` has, by dimension, what each piece wants, or nothing where each wants just itself.
/// Takes time in proportion to the number of pieces along those dimensions.
WindowPlan plan_windows(const Layout& layout, const std::vector<std::vector<Range>>& ranges,
                        const Edge& edge, const std::optional<Coordinate>& place);

}  // namespace shardtensor::internal
