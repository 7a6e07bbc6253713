#pragma once

#include <optional>
#include <vector>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// Says how one rank gets a box of a tensor's positions, which may reach over any ranks and beyond
/// the ends. A rank exchanges only with ranks that have its own coordinate on the axes that shard
/// nothing.
struct WindowPlan {
  /// The *patches* are the boxes of global positions that the rank wants, apart from those that are
  /// simply its own cells and those beyond a constant edge.
  std::vector<Box> patches;
  /// This fills the patches. Array 0 is the rank's shard, and array i + 1 is patch i.
  CommPlan exchange = {.is_local = true};
};

/// Plans the window of the rank at `place`. For each dimension, `ranges` lists what each piece
/// wants, or is empty if each wants just itself. The time taken is proportional to the number of
/// pieces along the dimensions that have a list.
WindowPlan plan_windows(const Layout& layout, const std::vector<std::vector<Range>>& ranges,
                        const Edge& edge, const std::optional<Coordinate>& place);

}  // namespace shardtensor::internal
