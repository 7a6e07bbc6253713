#pragma once

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/collectives/p2p/streams.h"

namespace shardtensor::internal {

/// Carries the streams of one exchange that go through the transport. Chunks go straight from and
/// to the caller's memory where that is compact, and otherwise through a few staging slots that
/// stay in cache.
class NetworkProtocol {
 public:
  explicit NetworkProtocol(PeerStreams& streams) : streams_(streams) {}

  /// Posts the first messages and the first chunks of all those streams.
  void start();
  /// Waits for a stream's first message, checks its header and delivers its data.
  void receive_first_message(PeerStream& incoming, Await await);
  void receive_chunk(PeerStream& incoming, int64_t chunk, Await await);
  /// Waits until a chunk has left, and posts the next one for its slot.
  void finish_chunk(PeerStream& outgoing, int64_t chunk, Await await);
  void end_send(const PeerStream& outgoing, Await await);
  void release_memory() { staging_ = Buffer(); }

 private:
  void prepare_chunks(PeerStream& stream) const;
  /// Returns false if no stream goes through the transport.
  bool allocate_staging();
  std::byte* memory_of(const PeerStream& stream, int64_t chunk) const;
  void await_message(const PeerStream& stream, int64_t chunk, Await await);
  void send_first_message(PeerStream& outgoing);
  void send_chunk(PeerStream& outgoing, int64_t chunk);
  void post_chunk_receive(PeerStream& incoming, int64_t chunk);

  PeerStreams& streams_;
  Buffer staging_;
  int window_ = 1;  // How many chunks of each stream are in flight.
};

}  // namespace shardtensor::internal
