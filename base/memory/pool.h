#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "shardtensor/base/memory.h"
#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/memory/shared_heap.h"

namespace shardtensor::internal {

/// This pool is behind buffer.h and memory.h. Fresh memory costs a page fault per page, which takes
/// longer than moving it between ranks, so freed blocks are kept in lists by size class. The pool
/// is thread-safe.
class Pool {
 public:
  static constexpr int64_t kLargestRequest = int64_t{1} << 56;

  /// Returns the pool that holds this process's tensors.
  static Pool& global();

  explicit Pool(MemoryGroups groups);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// Returns null if the memory cannot be had, even with the cache released.
  std::byte* allocate(int64_t bytes);
  void release(std::byte* data);

  MemoryStats stats();
  void reset_peak();
  void release_cache();
  /// Replaces the default bounds of the cache, which follow the limits on the process.
  void set_limit(int64_t bytes);

  /// Releases as many cached blocks as the control groups need, and returns whether `bytes` more
  /// then fit in those groups.
  bool make_room(int64_t bytes);
  // The next three methods call the pool's `MemoryGroups` under its lock.
  MemoryGroups::Room room();
  std::vector<uint64_t> group_ids();
  void set_sharers(std::span<const int> sharers);

  /// Makes the pool take its larger blocks from a shared heap from now on. Returns that heap, or
  /// null if there is none.
  const SharedHeap* share();
  /// Returns the heap of an earlier `share`, or null.
  const SharedHeap* heap();

 private:
  struct Block;
  struct List {
    Block* newest = nullptr;
    Block* oldest = nullptr;
  };
  enum class Fit : uint8_t {
    kSafely,
    kAlone,  // The block fits only if the group's other processes do not ask for as much.
    kNever,
  };

  static constexpr int kClassBits = 3;  // There are eight size classes per doubling.
  static constexpr int kClasses = 64 << kClassBits;

  static int64_t capacity_for(int64_t bytes);
  static int list_for(int64_t capacity, bool is_for_sharing);

  Block* obtain(int64_t bytes);
  Block* obtain_fresh(int64_t bytes, bool is_for_sharing);
  Block* ask_system(int64_t bytes, bool from_heap);
  void return_to_system(Block* block);
  Block* unlink(Block* block);
  void trim(int64_t most_cached, int64_t most_resident = kNoLimit);

  void refresh_limits();
  Fit fit(int64_t bytes);
  Block* claim_pages(Block* block, int64_t bytes, Fit how);
  void leave_shared_blocks_to_parent();

  std::mutex mutex_;
  MemoryGroups groups_;
  std::array<List, 2 * kClasses> lists_;  // The lists of private blocks come first.
  MemoryStats stats_;
  int64_t resident_ = 0;  // The kernel cannot take back this many of the cached bytes by itself.
  std::optional<int64_t> chosen_limit_;
  int64_t most_cached_ = 0;
  int64_t most_resident_ = 0;
  // The system has given this many bytes since the limits were last read.
  int64_t bytes_since_refresh_ = 0;
  uint64_t clock_ = 0;
  std::unique_ptr<SharedHeap> heap_;
  bool is_forked_ = false;
};

}  // namespace shardtensor::internal
