#pragma once

#include <algorithm>
#include <cstdint>

#include "shardtensor/collectives/p2p/signature.h"
#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// First messages and chunk slots each stay within this, for up to 4,096 peers.
inline constexpr int64_t kStagingBudget = 32 << 20;

/// How large a job's messages are. They shrink as it grows, which bounds the staging for all peers.
struct MessageSizes {
  /// What a stream's first message holds, and the size of the chunks with the rest; 0 without any.
  struct Cut {
    int64_t inlined;
    int64_t chunk_bytes;
  };

  MessageSizes(const Transport::Traits& traits, int world_size);

  /// Depends on the stream's size alone, so both ends, and all the terms of a reduction, cut alike.
  Cut cut(int64_t bytes) const {
    // Up to this many messages that need no handshake beat one that does.
    constexpr int64_t kMostEagerMessages = 3;
    constexpr int64_t kHeader = sizeof(Header);
    if (bytes + kHeader > eager_bytes && bytes + kHeader <= kMostEagerMessages * eager_bytes)
      return {std::min(eager_bytes - kHeader, inline_bytes), eager_bytes};
    return bytes > inline_bytes ? Cut{0, chunk_bytes} : Cut{bytes, 0};
  }

  /// The most that an exchange takes from the pool for `streams` through the transport, of which
  /// `long_streams` are beyond a first message.
  int64_t staging_bound(int64_t streams, int64_t long_streams) const;

  int64_t inline_bytes;  ///< The most that a first message carries beside its header.
  int64_t chunk_bytes;   ///< No chunk is larger.
  int64_t eager_bytes;
  int window;
};

}  // namespace shardtensor::internal
