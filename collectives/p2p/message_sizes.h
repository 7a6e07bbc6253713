#pragma once

#include <algorithm>
#include <cstdint>

#include "shardtensor/collectives/p2p/signature.h"
#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// The staging memory for first messages stays within this size for up to 4,096 peers, and so does
/// that for chunks.
inline constexpr int64_t kStagingBudget = 32 << 20;

/// The sizes of messages. They shrink as an exchange's peers grow in number, which bounds the
/// staging memory for all of those together.
struct MessageSizes {
  /// How a stream is cut: the bytes in its first message, and the size of the chunks that hold the
  /// rest, which is 0 if there are none.
  struct Cut {
    int64_t inlined;
    int64_t chunk_bytes;
  };

  MessageSizes(const Transport::Traits& traits, int world_size);

  /// Cuts a stream of an exchange with that `P2POps::most_peers`. Nothing else matters, so both
  /// ends, and all the terms of a reduction, are cut alike.
  Cut cut(int64_t bytes, int most_peers) const {
    // Up to this many messages that need no handshake are quicker than one that does.
    constexpr int64_t kMostEagerMessages = 3;
    constexpr int64_t kHeader = sizeof(Header);
    if (bytes + kHeader > eager_bytes && bytes + kHeader <= kMostEagerMessages * eager_bytes &&
        eager_bytes <= chunk_bytes_for(most_peers))
      return {std::min(eager_bytes - kHeader, inline_bytes), eager_bytes};
    return bytes > inline_bytes ? Cut{0, chunk_bytes_for(most_peers)} : Cut{bytes, 0};
  }

  int64_t chunk_bytes_for(int most_peers) const;

  /// Returns the most memory that an exchange takes from the pool for `streams` that go through the
  /// transport, of which `long_streams` do not fit in a first message.
  int64_t staging_bound(int64_t streams, int64_t long_streams, int most_peers) const;

  /// The most that a first message carries beside its header. It follows the size of the job,
  /// because it has to hold even between ranks that disagree on what the exchange is.
  int64_t inline_bytes;
  int64_t largest_chunk_bytes;
  int64_t eager_bytes;
  int window;
  int world_size;
};

}  // namespace shardtensor::internal
