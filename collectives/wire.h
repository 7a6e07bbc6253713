#pragma once

#include <cstdint>
#include <vector>

#include "shardtensor/collectives/signature.h"
#include "shardtensor/collectives/transport.h"

namespace shardtensor::internal {

class Neighbourhood;

/// First messages and chunk slots each stay within this, for up to 4,096 peers.
inline constexpr int64_t kStagingBudget = 32 << 20;

/// The largest message size, up to `wanted`, of which two per peer take half the budget.
int64_t affordable(int64_t wanted, int world_size);
/// The most that a first message carries beside its header.
int64_t inline_bytes_for(int world_size);
/// The most that an exchange takes from the pool for `streams` through a transport, of which
/// `long_streams` are beyond a first message.
int64_t staging_bound(const Transport::Traits& traits, int world_size, int64_t streams,
                      int64_t long_streams);

/// What the exchanges of one transport share.
struct Wire {
  Wire(Transport& carrier, const Neighbourhood* its_host, int own_rank, int world_size);

  /// One direction of the link to one peer.
  struct Lane {
    uint64_t streams = 0;  ///< So far. The peer's opposite lane counts the same.
    int stream = -1;       ///< Scratch space for grouping transfers by peer.
  };

  uint64_t streams_with(int peer) const { return to[peer].streams + from[peer].streams; }

  Transport& transport;
  const Neighbourhood* host;  ///< Null without the same-host path.
  int rank;
  Transport::Traits traits;  ///< With chunks small enough to bound the staging for all peers.
  int64_t inline_bytes;
  std::vector<Lane> to;
  std::vector<Lane> from;
  /// By peer: the calls that this rank rejected and that peer takes part in. Headers carry the
  /// count, so two ranks go on only if both rejected.
  std::vector<uint64_t> rejections;
};

/// What an exchange throws when a peer's header is not the one expected.
struct HeaderMismatch {
  Header ours;
  Header theirs;
  int peer;
};

}  // namespace shardtensor::internal
