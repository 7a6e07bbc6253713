#pragma once

#include <cstdint>
#include <vector>

#include "shardtensor/collectives/p2p/message_sizes.h"
#include "shardtensor/collectives/p2p/signature.h"
#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

class ShmContext;

/// What the exchanges of one transport share.
struct LinkState {
  LinkState(Transport& carrier, const ShmContext* its_host, int own_rank, int world_size);

  /// One direction of the link to one peer.
  struct PeerCounters {
    uint64_t streams = 0;  ///< So far. The peer's opposite lane counts the same.
    int stream = -1;       ///< Scratch space for grouping transfers by peer.
  };

  uint64_t streams_with(int peer) const { return to[peer].streams + from[peer].streams; }

  Transport& transport;
  const ShmContext* host;  ///< Null without the same-host path.
  int rank;
  bool has_wide_tags;
  MessageSizes sizes;
  std::vector<PeerCounters> to;
  std::vector<PeerCounters> from;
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
