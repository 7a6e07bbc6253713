#pragma once

#include <map>

#include "shardtensor/base/memory/first_touch.h"
#include "shardtensor/base/memory/shared_file.h"

namespace shardtensor::internal {

/// The shared heap gives the pool pages of one `SharedFile`, so that the host's other ranks can
/// read tensors in place. Only its const methods are thread-safe.
class SharedHeap {
 public:
  /// Creates a heap, or returns null if the system refuses. Tests pass a multiple of the system's
  /// page size, to stand for another system.
  static std::unique_ptr<SharedHeap> make(int64_t page_bytes = system_page_bytes());

  SharedFile::Name name() const { return file_.name(); }
  const std::byte* start() const { return addresses_.get(); }
  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start()) <
           static_cast<uintptr_t>(capacity());
  }

  /// Returns null if there is no room, or if private memory would get huge pages and this memory
  /// cannot. The kernels' threads touch the pages, as for a tensor that leaves `spare_bytes` unused
  /// at the end.
  void* allocate(int64_t bytes, int64_t spare_bytes = 0);
  void release(void* memory, int64_t bytes);

  /// The child of a fork calls this, since it would otherwise write to its parent's tensors.
  void forbid_access();

 private:
  SharedHeap(SharedFile file, Mapping addresses, int64_t page_bytes);

  int64_t capacity() const { return addresses_.get_deleter().bytes; }
  bool map_up_to(int64_t end);
  bool populate(std::byte* memory, int64_t bytes, int64_t used_bytes);

  SharedFile file_;
  Mapping addresses_;
  int64_t page_bytes_;
  int64_t mapped_ = 0;
  std::map<int64_t, int64_t> gaps_;  // This maps the start of each free range to its end.
  bool lacks_huge_pages_ = false;
};

/// Makes the global pool take its larger blocks from a shared heap from now on. Returns that heap,
/// or null if there is none.
const SharedHeap* share_pool();
/// Returns the heap of an earlier `share_pool`, or null.
const SharedHeap* pool_heap();

}  // namespace shardtensor::internal
