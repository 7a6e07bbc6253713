#include "shardtensor/base/memory/memory_limits.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

namespace shardtensor::internal {
namespace {

// Under strict overcommit accounting, all mappings have to fit in about the host's memory.
int64_t overcommit_limit() {
  const int descriptor = open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return kNoLimit;
  char mode = 0;
  const bool is_strict = read(descriptor, &mode, 1) == 1 && mode == '2';
  close(descriptor);
  return is_strict ? sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) : kNoLimit;
}

}  // namespace

int64_t address_limit() {
  static const int64_t kOfHost = overcommit_limit();
  rlim_t least = kOfHost;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit = {}; getrlimit(resource, &limit) == 0)
      least = std::min(least, limit.rlim_cur);
  }
  return static_cast<int64_t>(least);
}

bool can_map(int64_t bytes) {
  if (bytes <= 0) return true;
  void* trial = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (trial == MAP_FAILED) return false;
  munmap(trial, bytes);
  return true;
}

int64_t thread_stack_bytes() {
  pthread_attr_t defaults;
  size_t bytes = 0;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &bytes);
  pthread_attr_destroy(&defaults);
  return static_cast<int64_t>(bytes);
}

int threads_within_address_limit(int threads, int64_t bytes_each) {
  if (threads == 1) return 1;
  return static_cast<int>(std::min<int64_t>(threads, 1 + address_limit() / 4 / bytes_each));
}

MemoryGroups::MemoryGroups(const std::string& root) {
  for (const ControlGroup& group : ControlGroup::of_process("memory", root)) {
    if (group.memory_limit()) groups_.push_back({group});
  }
}

std::vector<uint64_t> MemoryGroups::ids() const {
  std::vector<uint64_t> all;
  all.reserve(groups_.size());
  for (const Limited& limited : groups_) all.push_back(limited.group.id());
  return all;
}

// The counts never fall, since a later world may be only a part of the job and so see fewer
// sharers.
void MemoryGroups::set_sharers(std::span<const int> sharers) {
  for (size_t at = 0; at < std::min(sharers.size(), groups_.size()); ++at)
    groups_[at].sharers = std::max(groups_[at].sharers, sharers[at]);
}

int64_t MemoryGroups::share_of_limit() const {
  int64_t least = kNoLimit;
  for (const auto& [group, sharers] : groups_) {
    if (const std::optional<int64_t> limit = group.memory_limit())
      least = std::min(least, *limit / sharers);
  }
  return least;
}

MemoryGroups::Room MemoryGroups::room() const {
  Room least;
  for (const auto& [group, sharers] : groups_) {
    const std::optional<ControlGroup::Room> own = group.memory_room();
    if (!own) continue;
    least.total = std::min(least.total, own->total);
    least.free = std::min(least.free, own->free);
    least.share_of_free = std::min(least.share_of_free, own->free / sharers);
  }
  return least;
}

}  // namespace shardtensor::internal
