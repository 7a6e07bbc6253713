#pragma once

#include <span>
#include <vector>

#include "shardtensor/planner/routes/index_map.h"

namespace shardtensor::internal {

/// Says that each rank reads a source through `map` for its shard of a result. The reach of the map
/// is `kOtherShards`.
struct MappedRead {
  /// The position of the source among the plan's arrays.
  int array;
  const Layout* source;
  const Layout* result;
  const IndexMap* map;
};

/// A patch is a box of a source that another rank holds.
struct Patch {
  int array;
  int owner;
  Box cells;  ///< The indices are global.
};

/// Says how one rank fetches the cells of other ranks that some reads need, in one round.
struct PatchPlan {
  /// Each run of a read that lies in another rank's shard lies within one of these.
  std::vector<Patch> patches;
  /// Its arrays are this rank's shards of the sources, followed by the patches.
  CommPlan exchange;
};

/// Plans for the rank at `place`, given the number of sources. Reads that overlap or adjoin share a
/// patch.
PatchPlan plan_patches(std::span<const MappedRead> reads, int sources, const Coordinate& place);

}  // namespace shardtensor::internal
