#pragma once

// A *region list* describes a sender's regions, so that a peer on the same host can read them where
// they are. It is sent in place of their elements.

#include <span>

#include "shardtensor/base/strided/region.h"
#include "shardtensor/collectives/transports/shm/shm_context.h"

namespace shardtensor::internal {

class RemoteRegionListWriter {
 public:
  RemoteRegionListWriter(const ShmContext& shm, std::span<std::byte> memory);

  /// Appends a region. Returns false if the list is full, or if packing the region would be quicker
  /// than having the peer read it.
  bool add(const Region& region);

 private:
  const ShmContext& shm_;
  std::span<int64_t> words_;
  size_t used_;
};

/// A region in the memory of another rank on this host.
struct RemoteRegion {
  Region region;
  /// Whether the region is mapped into this process. If not, its address is one for `read_process`.
  bool is_mapped;
};

/// Calls `fn` on each region of a list in turn. The regions stay mapped until the owner's next list
/// is read.
void for_each_remote_region(ShmPeer& owner, const std::byte* region_list,
                            absl::FunctionRef<void(const RemoteRegion&)> fn);

/// Copies as `copy` does, from the memory of another process. Returns false and sets `errno` if it
/// fails.
bool read_process(int process, const Region& to, const Region& from);

}  // namespace shardtensor::internal
