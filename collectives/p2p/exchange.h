#pragma once

#include <memory>
#include <vector>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/collectives/p2p/network_protocol.h"
#include "shardtensor/collectives/p2p/streams.h"
#include "shardtensor/collectives/traffic.h"
#include "shardtensor/collectives/transports/shm/shm_protocol.h"

namespace shardtensor::internal {

/// Carries out one `P2POps` on the CPU. An object serves many of them in turn, to save allocations.
///
/// This class decides the order of the work, and leaves each stream to the protocol of its path.
/// All ranks work through the first messages, then chunk 0 of every stream, then chunk 1, and so
/// on. That order cannot deadlock, and it fixes the order of every reduction.
class Exchange {
 public:
  explicit Exchange(LinkState& link_state) : streams_(link_state) {}

  /// Posts the first messages. If `finishes_at_once` is set, `given` is not copied, and has to last
  /// until `finish` returns.
  void start(const Header& header, const P2POps& given, bool finishes_at_once);
  /// Completes the exchange. It checks each peer's header before using that peer's data.
  void finish(Await await);
  void add_traffic_to(Traffic& traffic) const;

  /// Returns the message that the current `Await` is waiting for.
  Wait current_wait() const { return streams_.current_wait(); }
  /// Whether this exchange has the stream that a peer waits on, and has not yet posted the message.
  bool holds_up(const Wait& wait) const;
  /// Shares ownership of the regions' memory, for requests that can no longer be stopped.
  void keep_memory_alive();

 private:
  void receive_first_message(PeerStream& incoming, Await await);
  void receive_chunk(PeerStream& incoming, int64_t chunk, Await await);

  P2POps kept_ops_;  // This is a copy of the caller's, unless those last long enough.
  PeerStreams streams_;
  NetworkProtocol network_{streams_};
  ShmProtocol shm_{streams_};
  std::vector<std::shared_ptr<const Storage>> kept_alive_;
};

}  // namespace shardtensor::internal
