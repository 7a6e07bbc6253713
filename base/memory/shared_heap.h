#pragma once

#include <map>

#include "shardtensor/base/memory/shared_file.h"

namespace shardtensor::internal {

/// Pages of one `SharedFile`, for the pool, so that other ranks of the host can read tensors where
/// they are. Only the const methods are thread-safe.
class SharedHeap {
 public:
  /// Null if the system refuses.
  static std::unique_ptr<SharedHeap> make();

  SharedFile::Name name() const { return file_.name(); }
  const std::byte* start() const { return addresses_.get(); }
  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start()) <
           static_cast<uintptr_t>(capacity());
  }

  /// Null if there is no room, or if private memory would have huge pages and this cannot.
  void* allocate(int64_t bytes);
  void release(void* memory, int64_t bytes);

  /// For the child of a fork, which would otherwise write to its parent's tensors.
  void forbid_access();

 private:
  SharedHeap(SharedFile file, Mapping addresses);

  int64_t capacity() const { return addresses_.get_deleter().bytes; }
  bool map_up_to(int64_t end);
  bool populate(std::byte* memory, int64_t bytes);

  SharedFile file_;
  Mapping addresses_;
  int64_t mapped_ = 0;
  std::map<int64_t, int64_t> gaps_;  // From start to end.
  bool lacks_huge_pages_ = false;
};

/// Has the pool take its larger blocks from a shared heap from now on, and returns that, or null.
const SharedHeap* share_pool();
/// The heap of an earlier `share_pool`, or null.
const SharedHeap* pool_heap();

}  // namespace shardtensor::internal
