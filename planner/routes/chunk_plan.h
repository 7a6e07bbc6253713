#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/base/export.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/routes/chunk_grid.h"

namespace shardtensor::internal {

/// One rank's part in one round of assembling a file's chunks.
struct ChunkPlan {
  /// The indices of the chunks that this rank assembles. They are the plan's first arrays.
  std::vector<Shape> chunks;
  /// The boxes of the rank's shard that it sends, within that shard. They are the remaining arrays.
  std::vector<Box> outgoing;
  /// For each chunk, the box of the global tensor that comes from the rank's own shard.
  std::vector<Box> own_parts;
  CommPlan plan;
};

/// The route that assembles each chunk of a tensor on the rank that holds its first element.
/// Replicas take turns. The layout is not `Partial`, and has to outlive the route.
class ChunkRoute {
 public:
  /// The route is for the rank at `place`, which assembles at most `chunks_per_round` at a time.
  SHARDTENSOR_EXPORT ChunkRoute(const Layout& layout, ChunkGrid grid, const Coordinate& place,
                                int64_t chunks_per_round);

  /// Returns the number of rounds, which is the same on all ranks.
  int64_t rounds() const { return rounds_; }
  SHARDTENSOR_EXPORT ChunkPlan plan_round(int64_t round) const;

 private:
  const Layout& layout_;
  ChunkGrid grid_;
  Coordinate place_;
  // The ranks that together hold one copy of the tensor have coordinates that match this pattern.
  Coordinate pattern_;
  int64_t replica_ = 0;
  int64_t replicas_ = 1;
  // A chunk's *slot* is its number among those that start in the same shard.
  int64_t slots_per_round_ = 0;
  int64_t rounds_ = 0;
  // These are the parts of this shard that belong to chunks which other ranks assemble, by slot,
  // each with that rank.
  std::multimap<int64_t, std::pair<int, Box>> outgoing_;
};

}  // namespace shardtensor::internal
