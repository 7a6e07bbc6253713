#pragma once

#include <cstdint>

namespace shardtensor {

/// The tensor data that one rank has exchanged with others. Headers, shapes and copies within the
/// rank do not count.
struct Traffic {
  Traffic& operator+=(const Traffic& more) {
    bytes_sent += more.bytes_sent;
    bytes_received += more.bytes_received;
    bytes_sent_within_host += more.bytes_sent_within_host;
    messages_sent += more.messages_sent;
    return *this;
  }

  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;
  /// The part of `bytes_sent` that took the same-host path.
  int64_t bytes_sent_within_host = 0;
  /// The CPU backends count one message for each peer in each round.
  int64_t messages_sent = 0;
};

}  // namespace shardtensor
