#pragma once

#include <memory>
#include <vector>

#include "shardtensor/base/memory/shared_heap.h"
#include "shardtensor/collectives/process_group.h"
#include "shardtensor/collectives/transports/shm/doorbell.h"
#include "shardtensor/collectives/transports/shm/ring.h"

namespace shardtensor::internal {

/// A *local peer*: another rank on this host, reached through shared memory.
struct ShmPeer {
  /// The queues for one direction between the two ranks.
  struct Queues {
    Ring first_messages;  ///< Holds each stream's first message.
    Ring chunks;
    /// This count rises as the receiver reads the sender's regions.
    SharedCount* progress = nullptr;
  };

  Queues out;
  Queues in;
  Doorbell* doorbell = nullptr;
  int process = 0;
  /// The two parts of the peer's mailbox that concern this rank.
  Mapping doorbell_view;
  Mapping queues_view;
  SharedFile heap;
  /// The part of the peer's heap that has been needed so far.
  Mapping heap_view;
};

/// One rank's end of the same-host path, which is shared memory with each other rank on its host.
class ShmContext {
 public:
  /// The room in a first message beside its inline data.
  static constexpr int64_t kShmHeaderBytes = 128;

  /// Sets up the path. Collective. Returns null if this rank is alone on its host or has
  /// SHARDTENSOR_SAME_HOST=0, or if any rank on the host cannot share memory with the rest.
  static std::unique_ptr<ShmContext> connect(ProcessGroup& world_group, const char* operation,
                                             const Transport::Traits& backend);

  /// Returns null unless `rank` is a local peer.
  ShmPeer* shm_peer(int rank) const { return by_rank_[rank]; }
  Doorbell& doorbell() const { return *reinterpret_cast<Doorbell*>(mailbox_.get()); }
  bool is_whole_world() const { return shm_peers_.size() + 1 == by_rank_.size(); }
  /// Whether the host has more ranks than cores for them.
  bool is_oversubscribed() const { return is_oversubscribed_; }
  /// Returns the traits that decide the sizes of messages. They are the backend's, unless all ranks
  /// are on this host.
  const Transport::Traits& traits() const { return traits_; }

  /// Returns this process's shared heap, or null unless all local peers have opened it.
  const SharedHeap* heap() const { return heap_; }
  /// Whether all the ranks on this host may read each other's private memory.
  bool can_read_processes() const { return can_read_processes_; }

 private:
  Mapping mailbox_;
  std::vector<ShmPeer> shm_peers_;
  std::vector<ShmPeer*> by_rank_;
  Transport::Traits traits_ = {};
  const SharedHeap* heap_ = nullptr;
  bool can_read_processes_ = false;
  bool is_oversubscribed_ = false;
};

/// Throws unless SHARDTENSOR_SAME_HOST is 0, 1 or unset.
bool is_same_host_path_wanted();

}  // namespace shardtensor::internal
