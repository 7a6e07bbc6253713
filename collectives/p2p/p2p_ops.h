#pragma once

#include <optional>
#include <vector>

#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// One region going to, or coming from, the world rank `peer`.
struct Transfer {
  int peer = 0;
  Region region = {};
  /// If this is set on a receive, the arriving values are reduced into the region instead of
  /// overwriting it.
  std::optional<ReduceOp> combine = {};
};

/// The sends and receives of one rank in one round.
///
/// The n-th send to a peer matches that peer's n-th receive from this rank, and both have the same
/// dtype and element count. Elements travel in row-major order, whatever the strides. A rank may be
/// its own peer; both regions then have the same shape. No receive overlaps a send.
///
/// Receives may overlap each other if they combine. When all peers deliver the same list of
/// regions, they do so in the order listed, and the first may overwrite.
struct P2POps {
  std::vector<Transfer> sends = {};
  std::vector<Transfer> receives = {};
  /// This is as in `CommPlan`, and the same at both ends of each stream.
  int most_peers = 0;
};

}  // namespace shardtensor::internal
