// The pool behind buffer.h and memory.h. Fresh memory costs a page fault per page, which is more
// than moving it between ranks, so freed blocks are kept in lists by size class.

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <new>

#include "shardtensor/base/buffer.h"
#include "shardtensor/base/cuda/memory.h"
#include "shardtensor/base/fail.h"
#include "shardtensor/base/memory.h"
#include "shardtensor/base/shape.h"
#include "shardtensor/base/shared_heap.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr int64_t kAlignment = 64;
// Smaller tensors go between ranks within messages, and so need not be shared.
constexpr int64_t kSmallestShared = 8 << 10;
constexpr int64_t kLargestRequest = int64_t{1} << 56;
constexpr int kClassBits = 3;  // Eight size classes per doubling.

// Stands just before the memory that it describes.
struct alignas(kAlignment) Block {
  void* mapping;  // Null for a block from the C heap.
  int64_t mapped_bytes;
  int64_t capacity;
  int64_t requested;
  uint64_t freed_at;
  Block* older;
  Block* newer;
  bool predates_sharing;
};

int64_t capacity_for(int64_t bytes) {
  const auto rounded_down = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::max(rounded_down >> kClassBits, kAlignment);
  return std::max(round_up(bytes, step), kAlignment);
}

int size_class(int64_t capacity) {
  const int exponent = 63 - std::countl_zero(static_cast<uint64_t>(capacity));
  const int64_t leading = capacity >> (exponent - kClassBits);
  return ((exponent - 1) << kClassBits) + static_cast<int>(leading);
}

// Blocks that all began on a huge page would compete for the same cache sets.
int64_t stagger_for(int64_t capacity, int64_t serial) {
  return capacity < kHugePage ? serial % 7 * 9 * kAlignment : serial % 16 * (4096 + 9 * kAlignment);
}

Block* block_at(void* memory, int64_t stagger, void* mapping, int64_t mapped, int64_t capacity) {
  if (memory == nullptr) return nullptr;
  return new (static_cast<std::byte*>(memory) + stagger)
      Block{mapping, mapped, capacity, 0, 0, {}, {}, false};
}

Block* private_block(int64_t capacity, int64_t stagger) {
  if (capacity < kHugePage)
    return block_at(std::aligned_alloc(kAlignment, sizeof(Block) + capacity), 0, nullptr, 0,
                    capacity);
  const int64_t used = stagger + int64_t{sizeof(Block)} + capacity;
  const int64_t mapped = used + kHugePage;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  void* start = mapping;
  size_t space = mapped;
  std::align(kHugePage, used, start, space);
  madvise(start, used, MADV_HUGEPAGE);
  return block_at(start, stagger, mapping, mapped, capacity);
}

class Pool {
 public:
  std::byte* allocate(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    Block* block = bytes <= kLargestRequest ? obtain(capacity_for(bytes)) : nullptr;
    if (block == nullptr) {
      fail(ErrorCode::kOutOfMemory,
           "cannot allocate %d bytes with %d already in use; use more ranks or a smaller tensor",
           bytes, stats_.bytes_in_use);
    }
    block->requested = bytes;
    stats_.bytes_in_use += bytes;
    stats_.peak_bytes_in_use = std::max(stats_.peak_bytes_in_use, stats_.bytes_in_use);
    return reinterpret_cast<std::byte*>(block + 1);
  }

  void release(std::byte* data) {
    Block* block = reinterpret_cast<Block*>(data) - 1;
    const std::lock_guard lock(mutex_);
    if (is_forked_ && heap_->contains(block)) return;
    stats_.bytes_in_use -= block->requested;
    if (block->capacity > limit_ || (block->predates_sharing && heap_ != nullptr)) {
      return_to_system(block);
      return;
    }
    List& list = lists_[size_class(block->capacity)];
    block->freed_at = ++clock_;
    block->older = list.newest;
    block->newer = nullptr;
    (list.newest != nullptr ? list.newest->newer : list.oldest) = block;
    list.newest = block;
    stats_.bytes_cached += block->capacity;
    trim(limit_);
  }

  MemoryStats stats() {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void reset_peak() {
    const std::lock_guard lock(mutex_);
    stats_.peak_bytes_in_use = stats_.bytes_in_use;
  }

  void release_cache() {
    const std::lock_guard lock(mutex_);
    trim(0);
  }

  void set_limit(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
    trim(limit_);
  }

  const SharedHeap* share() {
    const std::lock_guard lock(mutex_);
    if (heap_ == nullptr) {
      heap_ = SharedHeap::make();
      if (heap_ != nullptr) trim(0);
    }
    return is_forked_ ? nullptr : heap_.get();
  }

  const SharedHeap* heap() {
    const std::lock_guard lock(mutex_);
    return is_forked_ ? nullptr : heap_.get();
  }

  void leave_shared_blocks_to_parent() {
    if (heap_ == nullptr) return;
    heap_->forbid_access();
    is_forked_ = true;
    lists_ = {};
    stats_.bytes_cached = 0;
  }

 private:
  struct List {
    Block* newest = nullptr;
    Block* oldest = nullptr;
  };

  // A tensor that grows or shrinks from step to step would otherwise leave a block in every class.
  Block* obtain(int64_t capacity) {
    const int own = size_class(capacity);
    for (int larger = own; larger < own + (1 << kClassBits); ++larger) {
      if (Block* cached = lists_[larger].newest) return unlink(cached);
    }
    for (int smaller = own - 1; smaller > own - (1 << kClassBits) && capacity <= limit_;
         --smaller) {
      if (lists_[smaller].oldest == nullptr) continue;
      return_to_system(unlink(lists_[smaller].oldest));
      break;
    }
    ++stats_.system_allocations;
    if (Block* fresh = ask_system(capacity)) return fresh;
    trim(0);
    return ask_system(capacity);
  }

  Block* ask_system(int64_t capacity) {
    const int64_t stagger = stagger_for(capacity, stats_.system_allocations);
    if (heap_ != nullptr && capacity >= kSmallestShared) {
      const int64_t used = stagger + int64_t{sizeof(Block)} + capacity;
      if (void* memory = heap_->allocate(used))
        return block_at(memory, stagger, memory, used, capacity);
    }
    Block* block = private_block(capacity, stagger);
    if (block != nullptr) block->predates_sharing = heap_ == nullptr && capacity >= kSmallestShared;
    return block;
  }

  void return_to_system(Block* block) {
    if (block->mapping == nullptr) {
      std::free(block);
    } else if (heap_ != nullptr && heap_->contains(block)) {
      heap_->release(block->mapping, block->mapped_bytes);
    } else {
      munmap(block->mapping, block->mapped_bytes);
    }
  }

  Block* unlink(Block* block) {
    List& list = lists_[size_class(block->capacity)];
    (block->newer != nullptr ? block->newer->older : list.newest) = block->older;
    (block->older != nullptr ? block->older->newer : list.oldest) = block->newer;
    stats_.bytes_cached -= block->capacity;
    return block;
  }

  void trim(int64_t limit) {
    const auto freed_at = [](const List& list) {
      return list.oldest != nullptr ? list.oldest->freed_at : UINT64_MAX;
    };
    while (stats_.bytes_cached > limit) {
      return_to_system(unlink(std::ranges::min_element(lists_, {}, freed_at)->oldest));
    }
  }

  std::mutex mutex_;
  std::array<List, 64 << kClassBits> lists_;
  MemoryStats stats_;
  int64_t limit_ = int64_t{1} << 30;
  uint64_t clock_ = 0;
  std::unique_ptr<SharedHeap> heap_;
  bool is_forked_ = false;
};

// Never destroyed: a static tensor may be freed after any destructor of ours.
Pool& pool() {
  static Pool& instance = *new Pool;
  return instance;
}

}  // namespace

const SharedHeap* share_pool() {
  static const int kRefusal =
      pthread_atfork(nullptr, nullptr, [] { pool().leave_shared_blocks_to_parent(); });
  return kRefusal == 0 ? pool().share() : nullptr;
}

const SharedHeap* pool_heap() { return pool().heap(); }

Buffer::Buffer(int64_t bytes) : data_(pool().allocate(bytes)) {}

void Buffer::Release::operator()(std::byte* data) const { pool().release(data); }

}  // namespace internal

MemoryStats memory_stats() { return internal::pool().stats(); }

void reset_peak_memory() { internal::pool().reset_peak(); }

void release_cached_memory() {
  internal::pool().release_cache();
  internal::cuda::release_cached();
}

void set_memory_cache_limit(int64_t bytes) {
  if (bytes < 0) {
    internal::fail_argument("set_memory_cache_limit: %d is negative; 0 turns the cache off", bytes);
  }
  internal::pool().set_limit(bytes);
}

}  // namespace shardtensor
