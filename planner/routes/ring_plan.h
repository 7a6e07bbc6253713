#pragma once

#include <cstdint>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// One rank's part in one turn of ring attention. Boxes leave out the last dimension, the width,
/// and count within their holder's shard. Either may be empty.
struct RingPlan {
  /// The plan's arrays hold the two blocks compactly, with each key followed by its value.
  enum Array : uint8_t { kOutgoing, kIncoming };

  Box outgoing;
  Box incoming;
  int64_t first_incoming_key = 0;  ///< This is a global index.
  CommPlan plan;                   ///< Its reverse returns the blocks' gradients to their holders.
};

/// Plans the turn in which the rank at `place` reads the part `chunk` of the keys that are `step`
/// pieces before its own. With `is_causal`, keys that no query of a rank can see are left out. A
/// key and its value have `width` elements together.
RingPlan plan_ring_turn(const Layout& queries, const Layout& keys, bool is_causal, int64_t width,
                        const Coordinate& place, int64_t step, const Box& chunk);

}  // namespace shardtensor::internal
