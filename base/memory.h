#pragma once

#include <cstdint>

namespace shardtensor {

/// These figures describe the process's memory pool, which holds CPU tensors of over 512 bytes and
/// the staging buffers of messages.
struct MemoryStats {
  /// This counts the bytes asked for, before rounding up to a size class.
  int64_t bytes_in_use = 0;
  /// The peak counts from the start, or from the last `reset_peak_memory`.
  int64_t peak_bytes_in_use = 0;
  int64_t bytes_cached = 0;        ///< These bytes have been freed, and are kept for reuse.
  int64_t system_allocations = 0;  ///< The pool has had to ask the system this many times.
};

MemoryStats memory_stats();

void reset_peak_memory();

/// Returns every cached block to the system, including GPU memory and pinned memory.
void release_cached_memory();

/// Sets the most bytes that the pool caches. The default is 1 GiB, or an eighth of this process's
/// share of a memory limit if that is less. The least recently used blocks are released first.
void set_memory_cache_limit(int64_t bytes);

}  // namespace shardtensor
