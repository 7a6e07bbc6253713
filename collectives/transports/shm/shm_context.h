#pragma once

#include <memory>
#include <vector>

#include "shardtensor/base/memory/shared_heap.h"
#include "shardtensor/collectives/process_group.h"
#include "shardtensor/collectives/transports/shm/doorbell.h"
#include "shardtensor/collectives/transports/shm/ring.h"

namespace shardtensor::internal {

/// Another rank of this host.
struct ShmPeer {
  /// One direction of the link.
  struct Way {
    Ring firsts;  ///< Each stream's first message.
    Ring chunks;
    /// Rises as the receiver reads what is lent to it.
    SharedCount* progress = nullptr;
  };

  Way out;
  Way in;
  Doorbell* doorbell = nullptr;
  int process = 0;
  /// The two parts of its mailbox that concern this rank.
  Mapping doorbell_view;
  Mapping way_view;
  SharedFile heap;
  /// The part of its heap that has been needed so far.
  Mapping heap_view;
};

/// One rank's end of the same-host path: shared memory with each other rank of its host.
class ShmContext {
 public:
  /// The room in a first message beside its inline data.
  static constexpr int64_t kEnvelopeBytes = 128;

  /// Collective. Null where the rank is alone on its host, has SHARDTENSOR_SAME_HOST=0, or any
  /// rank of the host cannot share memory with the rest.
  static std::unique_ptr<ShmContext> meet(ProcessGroup& world_group, const char* operation,
                                          const Transport::Traits& backend);

  /// Null unless `rank` is one.
  ShmPeer* shm_peer(int rank) const { return by_rank_[rank]; }
  Doorbell& doorbell() const { return *reinterpret_cast<Doorbell*>(mailbox_.get()); }
  bool is_whole_world() const { return shm_peers_.size() + 1 == by_rank_.size(); }
  /// Whether ranks have to share cores.
  bool is_crowded() const { return is_crowded_; }
  /// The backend's, unless no message needs it.
  const Transport::Traits& traits() const { return traits_; }

  /// This process's, if all neighbours have opened it.
  const SharedHeap* heap() const { return heap_; }
  /// Whether all may read each other's private memory.
  bool can_read_processes() const { return can_read_processes_; }

 private:
  Mapping mailbox_;
  std::vector<ShmPeer> shm_peers_;
  std::vector<ShmPeer*> by_rank_;
  Transport::Traits traits_ = {};
  const SharedHeap* heap_ = nullptr;
  bool can_read_processes_ = false;
  bool is_crowded_ = false;
};

/// Throws unless SHARDTENSOR_SAME_HOST is 0, 1 or unset.
bool is_same_host_path_wanted();

}  // namespace shardtensor::internal
