#include "shardtensor/base/memory/first_touch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "shardtensor/base/memory/shared_file.h"

namespace shardtensor::internal {
namespace {

// This `madvise` option came with Linux 5.14, and older C libraries do not name it.
constexpr int kPopulateWrite = 23;
// A kernel gives a thread at least this much of a float64 tensor.
constexpr int64_t kLeastBytesPerThread = 256 << 10;

constinit std::atomic<ParallelRunner> page_threads = nullptr;

}  // namespace

ParallelRunner set_page_threads(ParallelRunner runner) { return page_threads.exchange(runner); }

void for_each_share(int64_t bytes, int64_t capacity, int64_t page_bytes,
                    absl::FunctionRef<void(int64_t, int64_t)> fn) {
  const ParallelRunner runner = page_threads;
  const int64_t most_threads = bytes / kLeastBytesPerThread;
  if (runner == nullptr || most_threads < 2) return fn(0, capacity);
  // A page that two shares have parts of goes to the one that has its middle.
  const auto boundary = [&](int64_t offset) {
    if (offset == bytes) return capacity;
    return std::min((offset + page_bytes / 2) / page_bytes * page_bytes, capacity);
  };
  runner(bytes, most_threads, [&](int64_t begin, int64_t end) {
    if (boundary(begin) < boundary(end)) fn(boundary(begin), boundary(end));
  });
}

bool touch_pages(std::byte* memory, int64_t bytes) {
  if (madvise(memory, bytes, kPopulateWrite) == 0) return true;
  if (errno != EINVAL) return false;
  for (int64_t at = 0, page = system_page_bytes(); at < bytes; at += page) {
    volatile std::byte* first = memory + at;
    *first = static_cast<std::byte>(*first);
  }
  return true;
}

int64_t system_page_bytes() { return sysconf(_SC_PAGESIZE); }

// A huge page covers what one page of 8-byte entries would map.
bool has_usual_huge_pages(int64_t page_bytes) { return page_bytes / 8 * page_bytes == kHugePage; }

}  // namespace shardtensor::internal
