#include "shardtensor/base/memory/shared_heap.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <string>

#include "shardtensor/base/shape.h"

namespace shardtensor::internal {
namespace {

// This `madvise` option came with Linux 6.1, and older C libraries do not name it.
constexpr int kCollapse = 25;

bool has_huge_pages(const std::string& setting) {
  std::string choices;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/" + setting), choices);
  return !choices.empty() && choices.find("[never]") == std::string::npos &&
         choices.find("[deny]") == std::string::npos && prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 0;
}

bool are_addresses_limited() {
  rlimit limit = {};
  return getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
}

}  // namespace

std::unique_ptr<SharedHeap> SharedHeap::make(int64_t page_bytes) {
  // The addresses that the heap reserves would count against a limit on addresses.
  if (are_addresses_limited()) return nullptr;
  const int64_t capacity =
      std::min(sysconf(_SC_PHYS_PAGES) * system_page_bytes(), SharedFile::size_limit()) /
      kHugePage * kHugePage;
  SharedFile file(capacity);
  Mapping addresses = file.is_open() && capacity > 0 ? reserve_addresses(capacity) : nullptr;
  if (addresses == nullptr) return nullptr;
  return std::unique_ptr<SharedHeap>(
      new SharedHeap(std::move(file), std::move(addresses), page_bytes));
}

SharedHeap::SharedHeap(SharedFile file, Mapping addresses, int64_t page_bytes)
    : file_(std::move(file)),
      addresses_(std::move(addresses)),
      page_bytes_(page_bytes),
      gaps_{{0, capacity()}} {}

void* SharedHeap::allocate(int64_t bytes, int64_t spare_bytes) {
  if (bytes >= kHugePage && lacks_huge_pages_) return nullptr;
  const int64_t used_bytes = bytes - spare_bytes;
  bytes = round_up(bytes, page_bytes_);
  // The lowest gap that fits is taken, since readers map the file from its start.
  for (const auto& gap : gaps_) {
    const auto [gap_start, gap_end] = gap;
    const int64_t offset = bytes >= kHugePage ? round_up(gap_start, kHugePage) : gap_start;
    if (offset + bytes > gap_end) continue;
    if (!map_up_to(offset + bytes)) return nullptr;
    gaps_.erase(gap_start);
    if (gap_start < offset) gaps_[gap_start] = offset;
    if (offset + bytes < gap_end) gaps_[offset + bytes] = gap_end;
    std::byte* memory = addresses_.get() + offset;
    if (populate(memory, bytes, used_bytes)) return memory;
    release(memory, bytes);
    return nullptr;
  }
  return nullptr;
}

void SharedHeap::release(void* memory, int64_t bytes) {
  bytes = round_up(bytes, page_bytes_);
  madvise(memory, bytes, MADV_REMOVE);
  const int64_t offset = static_cast<std::byte*>(memory) - start();
  auto gap = gaps_.emplace(offset, offset + bytes).first;
  if (gap != gaps_.begin() && std::prev(gap)->second == offset) {
    gap = std::prev(gaps_.erase(gap));
    gap->second = offset + bytes;
  }
  if (const auto next = std::next(gap); next != gaps_.end() && next->first == gap->second) {
    gap->second = next->second;
    gaps_.erase(next);
  }
}

void SharedHeap::forbid_access() {
  mprotect(addresses_.get(), capacity(), PROT_NONE);
  gaps_.clear();
}

// The file is mapped no further than needed, since mlockall and core dumps would fill all that is
// mapped.
bool SharedHeap::map_up_to(int64_t end) {
  if (end <= mapped_) return true;
  // A limit that was set after the addresses were reserved would not stop the mapping by itself.
  if (are_addresses_limited()) return false;
  const int64_t more = round_up(end, kHugePage) - mapped_;
  std::byte* memory = addresses_.get() + mapped_;
  if (mmap(memory, more, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_.descriptor(),
           mapped_) == MAP_FAILED)
    return false;
  mapped_ += more;
  return true;
}

// Pages are populated now, since a later fault that finds no memory raises SIGBUS. Most systems
// give shared memory huge pages only by collapsing, which needs one small page in each huge one.
// The huge page then goes to the NUMA node of that small one.
bool SharedHeap::populate(std::byte* memory, int64_t bytes, int64_t used_bytes) {
  static const bool kHasPrivate = has_huge_pages("enabled");
  static const bool kHasShared = has_huge_pages("shmem_enabled");
  const bool wants_huge_pages = has_usual_huge_pages(page_bytes_) && (kHasPrivate || kHasShared);
  const int64_t whole = wants_huge_pages ? bytes / kHugePage * kHugePage : 0;
  const int64_t unit = whole > 0 ? kHugePage : page_bytes_;
  std::atomic<bool> has_pages = true;
  if (whole > 0 && kHasShared) {
    madvise(memory, whole, MADV_HUGEPAGE);
  } else if (whole > 0) {
    for_each_share(used_bytes, whole, unit, [&](int64_t begin, int64_t end) {
      for (int64_t offset = begin; offset < end && has_pages; offset += kHugePage) {
        if (!touch_pages(memory + offset, page_bytes_)) has_pages = false;
      }
    });
    if (!has_pages) return false;
    if (madvise(memory, whole, kCollapse) != 0) {
      lacks_huge_pages_ = errno == EINVAL;
      return false;
    }
  }
  for_each_share(used_bytes, bytes, unit, [&](int64_t begin, int64_t end) {
    if (!touch_pages(memory + begin, end - begin)) has_pages = false;
  });
  return has_pages;
}

}  // namespace shardtensor::internal
