#pragma once

// An all-gather spreads each participant's block along some paths. A reduce-scatter sends terms
// backwards along the same paths, and reduces them where paths meet. So each algorithm here is
// written once, as paths, and serves for both.

#include <span>
#include <vector>

#include "shardtensor/collectives/algorithms/network.h"
#include "shardtensor/collectives/algorithms/schedule.h"

namespace shardtensor::internal {

/// One round of the paths, in the direction of an all-gather.
struct BlockRound {
  struct Hop {
    int peer;   ///< A world rank, which may be this one.
    int block;  ///< The position of the participant whose block it is.
  };

  const char* gather_purpose;
  const char* scatter_purpose;
  int most_peers;
  std::vector<Hop> sends = {};
  std::vector<Hop> receives = {};
};

using BlockPaths = std::vector<BlockRound>;

/// How a set of ranks reach each other.
enum class Fanout : uint8_t {
  kDirect,       ///< Each sends to every other, in one round.
  kLogarithmic,  ///< Each sends one message in each of log2(n) rounds, as in Bruck's algorithm.
};

BlockPaths flat_paths(const Participants& participants, Fanout fanout);

/// Returns paths on which a block crosses to each other host once, within its lane.
BlockPaths hierarchical_paths(const Participants& participants, const HostGroups& groups,
                              Fanout between_hosts);

/// Appends the rounds of an all-gather. `own` is this rank's block, or is empty if that is already
/// in its place among `all`.
void add_all_gather(Schedule& schedule, const BlockPaths& paths, const Participants& participants,
                    std::span<const Message> own, std::span<const Message> all);

/// Appends the rounds of a reduce-scatter of the `terms` of all blocks into the cells `own`.
void add_reduce_scatter(Schedule& schedule, const BlockPaths& paths,
                        const Participants& participants, ReduceOp op,
                        std::span<const Message> terms, std::span<const Message> own);

}  // namespace shardtensor::internal
