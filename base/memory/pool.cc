#include "shardtensor/base/memory/pool.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <new>
#include <utility>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/memory/first_touch.h"
#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/base/shape.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kAlignment = 64;
// Tensors below this size go between ranks inside messages, and so need not be in shared memory.
constexpr int64_t kSmallestShared = 8 << 10;
constexpr int64_t kDefaultCacheBytes = int64_t{1} << 30;
// The pool cannot foresee the host program's own allocations, so it caches only this fraction of a
// limit.
constexpr int64_t kCacheDivisor = 8;
// The pool reads the limits again after this much fresh memory, whose page faults cost far more.
constexpr int64_t kBytesPerRefresh = 1 << 20;
// This much is left under any limit for stacks, messages and the small needs of other libraries.
constexpr int64_t kReserve = 4 << 20;

// Blocks start at varying offsets. If all began on a huge page, they would compete for the same
// cache sets.
int64_t stagger_for(int64_t capacity, int64_t serial) {
  return capacity < kHugePage ? serial % 7 * 9 * kAlignment : serial % 16 * (4096 + 9 * kAlignment);
}

// While the result lives, a failing `new` does not call back into the pool, whose lock is held.
ScopedValue<const char*> plain_new() { return {thread_context.call_name, nullptr}; }

}  // namespace

// A block's header stands just before the memory that it describes.
struct alignas(kAlignment) Pool::Block {
  static Block* at(void* memory, int64_t stagger, void* mapping, int64_t mapped, int64_t capacity) {
    if (memory == nullptr) return nullptr;
    return new (static_cast<std::byte*>(memory) + stagger)
        Block{.mapping = mapping, .mapped_bytes = mapped, .capacity = capacity};
  }

  static Block* make_private(int64_t capacity, int64_t stagger) {
    if (capacity < kHugePage)
      return at(std::aligned_alloc(kAlignment, sizeof(Block) + capacity), 0, nullptr, 0, capacity);
    const int64_t used = stagger + int64_t{sizeof(Block)} + capacity;
    const int64_t mapped = used + kHugePage;
    void* pages = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    void* start = pages;
    size_t space = mapped;
    std::align(kHugePage, used, start, space);
    madvise(start, used, MADV_HUGEPAGE);
    return at(start, stagger, pages, mapped, capacity);
  }

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
  int64_t resident_bytes() const { return is_reclaimable ? kHugePage : capacity; }

  // Has the kernels' threads touch the pages of a private block, which a fill or a copy would
  // otherwise put all on the caller's NUMA node. With one thread, or with more than half of the
  // machine's memory, the pages are left until they are written.
  void spread_pages(int64_t bytes) {
    const int64_t page = system_page_bytes();
    if (mapping == nullptr || bytes / page > sysconf(_SC_PHYS_PAGES) / 2) return;
    const int64_t before = reinterpret_cast<intptr_t>(data()) & (kHugePage - 1);
    const int64_t used = before + bytes;
    for_each_share(used, used, has_usual_huge_pages(page) ? kHugePage : page,
                   [&](int64_t begin, int64_t end) {
                     if (end - begin < used) touch_pages(data() - before + begin, end - begin);
                   });
  }

  // Lets the kernel take a private block's pages if memory runs short, except the header's huge
  // page.
  void make_reclaimable() {
    if (capacity < 2 * kHugePage) return;
    const int64_t kept = -reinterpret_cast<intptr_t>(data()) & (kHugePage - 1);
    is_reclaimable = madvise(data() + kept, capacity - kept, MADV_FREE) == 0;
  }

  void* mapping;  // The mapping is null for a block from the C heap.
  int64_t mapped_bytes;
  int64_t capacity;
  int64_t requested = 0;
  uint64_t freed_at = 0;
  Block* older = nullptr;
  Block* newer = nullptr;
  bool is_for_sharing = false;  // The block may still be private, if the shared heap refused it.
  bool predates_sharing = false;
  bool is_reclaimable = false;
};

// The global pool is never destroyed, since a static tensor may be freed after any destructor of
// ours. A fork waits for its lock, which the child could never get from another thread.
Pool& Pool::global() {
  static Pool& instance = []() -> Pool& {
    const auto plain = plain_new();
    static Pool& made = *new Pool(MemoryGroups());
    pthread_atfork([] { made.mutex_.lock(); }, [] { made.mutex_.unlock(); },
                   [] {
                     made.leave_shared_blocks_to_parent();
                     made.mutex_.unlock();
                   });
    return made;
  }();
  return instance;
}

Pool::Pool(MemoryGroups groups) : groups_(std::move(groups)) { refresh_limits(); }

Pool::~Pool() { trim(0); }

std::byte* Pool::allocate(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  Block* block = bytes <= kLargestRequest ? obtain(bytes) : nullptr;
  if (block == nullptr) return nullptr;
  block->requested = bytes;
  stats_.bytes_in_use += bytes;
  stats_.peak_bytes_in_use = std::max(stats_.peak_bytes_in_use, stats_.bytes_in_use);
  return block->data();
}

void Pool::release(std::byte* data) {
  Block* block = reinterpret_cast<Block*>(data) - 1;
  const std::lock_guard lock(mutex_);
  if (is_forked_ && heap_->contains(block)) return;
  stats_.bytes_in_use -= block->requested;
  if (block->capacity > most_cached_ || (block->predates_sharing && heap_ != nullptr))
    return return_to_system(block);
  if (resident_ + block->capacity > most_resident_) {
    if (heap_ == nullptr || !heap_->contains(block)) block->make_reclaimable();
    if (block->resident_bytes() > most_resident_) return return_to_system(block);
  }
  List& list = lists_[list_for(block->capacity, block->is_for_sharing)];
  block->freed_at = ++clock_;
  block->older = list.newest;
  block->newer = nullptr;
  (list.newest != nullptr ? list.newest->newer : list.oldest) = block;
  list.newest = block;
  stats_.bytes_cached += block->capacity;
  resident_ += block->resident_bytes();
  if (stats_.bytes_cached > most_cached_ || resident_ > most_resident_)
    trim(most_cached_, most_resident_);
}

MemoryStats Pool::stats() {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Pool::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak_bytes_in_use = stats_.bytes_in_use;
}

void Pool::release_cache() {
  const std::lock_guard lock(mutex_);
  trim(0);
}

void Pool::set_limit(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  chosen_limit_ = bytes;
  refresh_limits();
}

bool Pool::make_room(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  return fit(bytes) != Fit::kNever;
}

MemoryGroups::Room Pool::room() {
  const std::lock_guard lock(mutex_);
  return groups_.room();
}

std::vector<uint64_t> Pool::group_ids() {
  const auto plain = plain_new();
  const std::lock_guard lock(mutex_);
  return groups_.ids();
}

void Pool::set_sharers(std::span<const int> sharers) {
  const std::lock_guard lock(mutex_);
  groups_.set_sharers(sharers);
  refresh_limits();
}

const SharedHeap* Pool::share() {
  const auto plain = plain_new();
  const std::lock_guard lock(mutex_);
  if (heap_ == nullptr) {
    heap_ = SharedHeap::make();
    if (heap_ != nullptr) trim(0);
  }
  return is_forked_ ? nullptr : heap_.get();
}

const SharedHeap* Pool::heap() {
  const std::lock_guard lock(mutex_);
  return is_forked_ ? nullptr : heap_.get();
}

int64_t Pool::capacity_for(int64_t bytes) {
  const auto rounded_down = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::max(rounded_down >> kClassBits, kAlignment);
  return std::max(round_up(bytes, step), kAlignment);
}

int Pool::list_for(int64_t capacity, bool is_for_sharing) {
  const int exponent = 63 - std::countl_zero(static_cast<uint64_t>(capacity));
  const int64_t leading = capacity >> (exponent - kClassBits);
  return (is_for_sharing ? kClasses : 0) + ((exponent - 1) << kClassBits) +
         static_cast<int>(leading);
}

// A request takes a slightly larger cached block, or else releases a slightly smaller one. A tensor
// that grows or shrinks from step to step would otherwise leave a block in every size class.
inline Pool::Block* Pool::obtain(int64_t bytes) {
  const int64_t capacity = capacity_for(bytes);
  const bool is_for_sharing = capacity >= kSmallestShared && heap_ != nullptr && !is_forked_ &&
                              !thread_context.wants_private_memory;
  const int own = list_for(capacity, is_for_sharing);
  for (int larger = own; larger < own + (1 << kClassBits); ++larger) {
    if (lists_[larger].newest == nullptr) continue;
    Block* cached = unlink(lists_[larger].newest);
    if (!std::exchange(cached->is_reclaimable, false)) return cached;
    // The kernel may have taken the block's pages.
    return claim_pages(cached, bytes, fit(bytes));
  }
  for (int smaller = own - 1; smaller > own - (1 << kClassBits) && capacity <= most_cached_;
       --smaller) {
    if (lists_[smaller].oldest == nullptr) continue;
    return_to_system(unlink(lists_[smaller].oldest));
    break;
  }
  ++stats_.system_allocations;
  if (Block* fresh = obtain_fresh(bytes, is_for_sharing)) return fresh;
  trim(0);
  return obtain_fresh(bytes, is_for_sharing);
}

[[gnu::cold]] Pool::Block* Pool::obtain_fresh(int64_t bytes, bool is_for_sharing) {
  const int64_t capacity = capacity_for(bytes);
  bytes_since_refresh_ = std::min(bytes_since_refresh_ + capacity, kBytesPerRefresh);
  const bool refreshes = bytes_since_refresh_ == kBytesPerRefresh;
  Fit how = Fit::kSafely;
  if (refreshes) {
    refresh_limits();
    how = fit(bytes);
    if (how == Fit::kNever) return nullptr;
  }
  // The shared heap populates a whole block at once, with no way to stop partway.
  Block* block = ask_system(bytes, is_for_sharing && how == Fit::kSafely);
  if (block == nullptr) return nullptr;
  block->is_for_sharing = is_for_sharing;
  block->predates_sharing = heap_ == nullptr && capacity >= kSmallestShared;
  if (!refreshes) return block;
  if (address_limit() != kNoLimit && !can_map(kReserve)) how = Fit::kNever;
  if (how == Fit::kSafely && (heap_ == nullptr || !heap_->contains(block)))
    block->spread_pages(bytes);
  block = claim_pages(block, bytes, how);
  if (block != nullptr) bytes_since_refresh_ = 0;
  return block;
}

Pool::Block* Pool::ask_system(int64_t bytes, bool from_heap) {
  const int64_t capacity = capacity_for(bytes);
  const int64_t stagger = stagger_for(capacity, stats_.system_allocations);
  if (from_heap) {
    const auto plain = plain_new();
    const int64_t used = stagger + int64_t{sizeof(Block)} + capacity;
    if (void* memory = heap_->allocate(used, capacity - bytes))
      return Block::at(memory, stagger, memory, used, capacity);
  }
  return Block::make_private(capacity, stagger);
}

void Pool::return_to_system(Block* block) {
  if (block->mapping == nullptr) {
    std::free(block);
  } else if (heap_ != nullptr && heap_->contains(block)) {
    const auto plain = plain_new();
    heap_->release(block->mapping, block->mapped_bytes);
  } else {
    munmap(block->mapping, block->mapped_bytes);
  }
}

Pool::Block* Pool::unlink(Block* block) {
  List& list = lists_[list_for(block->capacity, block->is_for_sharing)];
  (block->newer != nullptr ? block->newer->older : list.newest) = block->older;
  (block->older != nullptr ? block->older->newer : list.oldest) = block->newer;
  stats_.bytes_cached -= block->capacity;
  resident_ -= block->resident_bytes();
  return block;
}

void Pool::trim(int64_t most_cached, int64_t most_resident) {
  const auto freed_at = [](const List& list) {
    return list.oldest != nullptr ? list.oldest->freed_at : UINT64_MAX;
  };
  while (stats_.bytes_cached > most_cached || resident_ > most_resident)
    return_to_system(unlink(std::ranges::min_element(lists_, {}, freed_at)->oldest));
}

void Pool::refresh_limits() {
  most_cached_ =
      chosen_limit_.value_or(std::min(kDefaultCacheBytes, address_limit() / kCacheDivisor));
  most_resident_ = chosen_limit_.value_or(groups_.share_of_limit() / kCacheDivisor);
  trim(most_cached_, most_resident_);
}

[[gnu::cold]] Pool::Fit Pool::fit(int64_t bytes) {
  // A block of the shared heap has pages for all its capacity.
  const int64_t most_needed = capacity_for(bytes) + kReserve;
  MemoryGroups::Room room = groups_.room();
  if (room.share_of_free < most_needed && resident_ > 0) {
    trim(kNoLimit, std::max<int64_t>(resident_ - (most_needed - room.share_of_free), 0));
    room = groups_.room();
  }
  // The groups do not count the tensors that have not been written yet, and the pool does.
  if (bytes + kReserve > std::min(room.free, room.total - stats_.bytes_in_use)) return Fit::kNever;
  return most_needed <= room.share_of_free ? Fit::kSafely : Fit::kAlone;
}

// Ranks usually allocate together, and each may have seen the same free memory. If that is not
// enough for all of them, pages are touched a few at a time, so that each rank sees the group
// filling before it is full. A block that does not fit goes back to the system.
Pool::Block* Pool::claim_pages(Block* block, int64_t bytes, Fit how) {
  constexpr int64_t kPage = 4096;
  for (int64_t done = 0; how == Fit::kAlone && done < bytes; done += kHugePage) {
    if (groups_.room().share_of_free < kReserve) trim(0);
    if (groups_.room().share_of_free < kReserve) how = Fit::kNever;
    for (int64_t at = done; how != Fit::kNever && at < std::min(done + kHugePage, bytes);
         at += kPage)
      block->data()[at] = {};
  }
  if (how != Fit::kNever) return block;
  return_to_system(block);
  return nullptr;
}

void Pool::leave_shared_blocks_to_parent() {
  if (heap_ == nullptr) return;
  heap_->forbid_access();
  is_forked_ = true;
  std::fill(lists_.begin() + kClasses, lists_.end(), List());
  stats_.bytes_cached = 0;
  resident_ = 0;
  for (const List& list : lists_) {
    for (const Block* block = list.oldest; block != nullptr; block = block->newer) {
      stats_.bytes_cached += block->capacity;
      resident_ += block->resident_bytes();
    }
  }
}

Buffer::Buffer(int64_t bytes) : data_(Pool::global().allocate(bytes)) {
  if (data_ == nullptr) fail_out_of_memory(bytes, "a tensor");
}

void Buffer::Release::operator()(std::byte* data) const { Pool::global().release(data); }

}  // namespace shardtensor::internal
