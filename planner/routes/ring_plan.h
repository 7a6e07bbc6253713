#pragma once

#include <cstdint>
#include <optional>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// Says whether blocks are of keys with their values, or of queries.
enum class RingSide : uint8_t { kKeys, kQueries };

/// One rank's part in moving the blocks of one side, in one turn of ring attention. Boxes leave out
/// the width and count key heads. They count within their holder's shard, except that the indices
/// of the tokens are global. Either may be empty.
struct RingPlan {
  /// The plan's arrays are one-dimensional, and hold the two blocks compactly.
  enum Array : uint8_t { kOutgoing, kIncoming };

  Box outgoing;
  Box incoming;
  CommPlan plan;  ///< Its reverse returns results to the blocks' holders.
};

/// Says which rank of a ring computes which scores. In step s, each rank sends blocks to the rank s
/// pieces after it. Those are keys, without the ones that causality hides.
///
/// Causality leaves the first ranks little to do. So in a *balanced* ring, a rank whose keys lie
/// more than half the ring before some queries receives those queries instead, in a step where it
/// would be idle. Two ranks that are exactly half the ring apart each take half of the keys.
class RingRoute {
 public:
  /// Both layouts are of [..., tokens, width], and outlive the route. If `diagonal` is set, query i
  /// sees the keys up to i + `diagonal`. The ring is balanced if `may_balance` is set and that
  /// spares its busiest rank work.
  RingRoute(const Layout& queries, const Layout& keys, std::optional<int64_t> diagonal,
            bool may_balance);

  /// Returns the last step in which any rank sends a block of `side`, or 0.
  int64_t steps(RingSide side) const { return side == RingSide::kKeys ? key_steps_ : query_steps_; }

  /// Plans the turn of `step` that moves the part `chunk` of each shard. One index of a box stands
  /// for `width` elements.
  RingPlan plan_turn(RingSide side, const Coordinate& place, int64_t step, const Box& chunk,
                     int64_t width) const;

  /// Returns the keys that the rank at `place` pairs with the queries that it receives in `step`.
  Range keys_for_visitors(const Coordinate& place, int64_t step) const;

 private:
  /// The keys of one piece that the queries of another see are divided between the two ranks.
  struct Division {
    Range sent;
    Range kept;
  };

  Division divide(Range queries, int64_t reader, int64_t holder) const;
  Division divide(const Coordinate& reader, const Coordinate& holder) const;
  Coordinate place_after(Coordinate place, int64_t steps) const;
  Box block_between(RingSide side, const Coordinate& sender, const Coordinate& receiver,
                    const Box& chunk) const;
  /// Sets the numbers of steps, and returns the most scores that any rank computes.
  double count_steps_and_scores();

  const Layout& queries_;
  const Layout& keys_;
  std::optional<int64_t> diagonal_;
  int dim_;  // This is the dimension of the tokens.
  int64_t pieces_;
  bool is_balanced_ = false;
  int64_t key_steps_;
  int64_t query_steps_ = 0;
};

}  // namespace shardtensor::internal
