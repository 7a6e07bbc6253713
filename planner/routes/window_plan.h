#pragma once

#include <optional>
#include <vector>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// Says how one rank gets a box of a tensor's positions, which may reach over any ranks and beyond
/// the ends. A rank exchanges only with ranks that have its own coordinate on the axes that shard
/// nothing.
struct WindowPlan {
  struct Patch {
    int peer;
    /// The global positions, as the rank that wants them counts.
    Box positions;
    /// The cells within the owner's shard. They are meaningful only if the owner is this rank.
    SourceCells cells;
  };

  /// `wanted` lists what this rank gets, from itself too, and `served` what it sends to others. No
  /// patch covers the positions beyond a constant edge.
  std::vector<Patch> wanted;
  std::vector<Patch> served;
  /// Whether any rank might send to another.
  bool communicates = false;
};

/// Plans the window of the rank at `place`. For each dimension, `ranges` lists what each piece
/// wants, or is empty if each wants just itself. The time taken is proportional to the number of
/// pieces along the dimensions that have a list.
WindowPlan plan_windows(const Layout& layout, const std::vector<std::vector<Range>>& ranges,
                        const Edge& edge, const std::optional<Coordinate>& place);

}  // namespace shardtensor::internal
