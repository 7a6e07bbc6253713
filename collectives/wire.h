#pragma once

#include <cstdint>
#include <vector>

#include "shardtensor/collectives/message_sizes.h"
#include "shardtensor/collectives/signature.h"
#include "shardtensor/collectives/transport.h"

namespace shardtensor::internal {

class Neighbourhood;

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
  bool has_wide_tags;
  MessageSizes sizes;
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
