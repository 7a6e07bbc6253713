#include "shardtensor/io/formats/chunks.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "shardtensor/base/util/affinity.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal {

Shape even_chunks(const Shape& shape, int64_t item_bytes, int64_t bytes) {
  Shape chunks = shape;
  std::ranges::replace(chunks, 0, 1);
  while (chunks.numel() > bytes / item_bytes) {
    int64_t& longest = *std::ranges::max_element(chunks);
    longest = ceil_div(longest, 2);
  }
  return chunks;
}

Shape contiguous_chunks(const Shape& shape, int64_t item_bytes, int64_t bytes) {
  Shape chunks = shape;
  int64_t capacity = bytes / item_bytes;
  for (int dim = shape.size() - 1; dim >= 0; capacity /= chunks[dim--])
    chunks[dim] = std::clamp<int64_t>(shape[dim], 1, capacity);
  return chunks;
}

void for_each_on_threads(int64_t count, int64_t bytes, absl::FunctionRef<void(int64_t)> fn,
                         int min_cores) {
  constexpr int64_t kAllBytes = 64 << 20;
  constexpr int64_t kMinBytesPerThread = 256 << 10;
  bytes = std::max<int64_t>(bytes, 1);
  const auto threads = std::min<int64_t>({std::max(kernel_threads(), min_cores), kAllBytes / bytes,
                                          count / ceil_div(kMinBytesPerThread, bytes)});
  std::atomic<int64_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (int64_t number = next++; number < count && !has_failed; number = next++) fn(number);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> workers;
    start_unbound_threads([&] {
      while (std::ssize(workers) + 1 < threads) workers.emplace_back(work);
    });
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardtensor::internal
