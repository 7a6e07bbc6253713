#pragma once

#include <cstdint>

namespace shardtensor {

/// The state of the process-wide pool behind CPU tensors of over 512 bytes, and message staging.
struct MemoryStats {
  int64_t bytes_in_use = 0;        ///< As asked for, before rounding up to a size class.
  int64_t peak_bytes_in_use = 0;   ///< Since the start, or since `reset_peak_memory`.
  int64_t bytes_cached = 0;        ///< Freed, and kept for reuse.
  int64_t system_allocations = 0;  ///< How often the pool had to ask the system.
};

MemoryStats memory_stats();

void reset_peak_memory();

/// Hands every cached block back to the system, those of GPUs and pinned memory too.
void release_cached_memory();

/// Bounds the cache, in place of the default: 1 GiB, or an eighth of this process's share of a
/// limit on memory if that is less. The blocks unused for longest go first.
void set_memory_cache_limit(int64_t bytes);

}  // namespace shardtensor
