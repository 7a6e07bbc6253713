#pragma once

// A *loan* is a list of regions that a neighbour reads where they are, in place of their elements.

#include <span>

#include "shardtensor/base/strided/region.h"
#include "shardtensor/collectives/transports/shm/shm_context.h"

namespace shardtensor::internal {

class RemoteRegionListWriter {
 public:
  RemoteRegionListWriter(const ShmContext& host, std::span<std::byte> memory);

  /// False if the list is full, or if copying the region would be quicker than lending it.
  bool add(const Region& region);

 private:
  const ShmContext& host_;
  std::span<int64_t> words_;
  size_t used_;
};

/// A region of a neighbour's.
struct RemoteRegion {
  Region region;
  /// Otherwise its address is one for `read_process`.
  bool is_mapped;
};

/// Calls `fn` on a loan's regions in turn. They stay mapped until the lender's next loan is read.
void for_each_remote_region(ShmPeer& owner, const std::byte* region_list,
                            absl::FunctionRef<void(const RemoteRegion&)> fn);

/// `copy`, from the memory of another process. Sets `errno` if it fails.
bool read_process(int process, const Region& to, const Region& from);

}  // namespace shardtensor::internal
