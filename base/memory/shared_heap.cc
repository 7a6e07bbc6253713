#include "shardtensor/base/memory/shared_heap.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <string>

#include "shardtensor/base/shape.h"

namespace shardtensor::internal {
namespace {

// These `madvise` options came with Linux 5.14 and 6.1, and older C libraries do not name them.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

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

std::unique_ptr<SharedHeap> SharedHeap::make() {
  // The addresses that the heap reserves would count against a limit on addresses.
  if (are_addresses_limited()) return nullptr;
  const int64_t capacity =
      std::min(sysconf(_SC_PHYS_PAGES) * page_bytes(), SharedFile::size_limit()) / kHugePage *
      kHugePage;
  SharedFile file(capacity);
  Mapping addresses = file.is_open() && capacity > 0 ? reserve_addresses(capacity) : nullptr;
  if (addresses == nullptr) return nullptr;
  return std::unique_ptr<SharedHeap>(new SharedHeap(std::move(file), std::move(addresses)));
}

SharedHeap::SharedHeap(SharedFile file, Mapping addresses)
    : file_(std::move(file)), addresses_(std::move(addresses)), gaps_{{0, capacity()}} {}

void* SharedHeap::allocate(int64_t bytes) {
  if (bytes >= kHugePage && lacks_huge_pages_) return nullptr;
  bytes = round_up(bytes, page_bytes());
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
    if (populate(memory, bytes)) return memory;
    release(memory, bytes);
    return nullptr;
  }
  return nullptr;
}

void SharedHeap::release(void* memory, int64_t bytes) {
  bytes = round_up(bytes, page_bytes());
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
bool SharedHeap::populate(std::byte* memory, int64_t bytes) {
  const auto touch = [](std::byte* from, int64_t length) {
    return madvise(from, length, kPopulateWrite) == 0 || errno == EINVAL;
  };
  const int64_t whole = bytes / kHugePage * kHugePage;
  if (whole > 0) {
    static const bool kHasPrivate = has_huge_pages("enabled");
    static const bool kHasShared = has_huge_pages("shmem_enabled");
    if (kHasShared) madvise(memory, whole, MADV_HUGEPAGE);
    for (int64_t offset = 0; offset < whole; offset += kHugePage) {
      if (!touch(memory + offset, page_bytes())) return false;
    }
    if (kHasPrivate && !kHasShared && madvise(memory, whole, kCollapse) != 0) {
      lacks_huge_pages_ = errno == EINVAL;
      return false;
    }
  }
  return touch(memory, bytes);
}

}  // namespace shardtensor::internal
