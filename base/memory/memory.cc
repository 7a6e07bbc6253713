// This file defines the functions of memory.h and shared_heap.h that use the global pool.

#include "shardtensor/base/memory.h"

#include "shardtensor/base/gpu/memory.h"
#include "shardtensor/base/memory/pool.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor {

using internal::Pool;

const internal::SharedHeap* internal::share_pool() { return Pool::global().share(); }

const internal::SharedHeap* internal::pool_heap() { return Pool::global().heap(); }

MemoryStats memory_stats() { return Pool::global().stats(); }

void reset_peak_memory() { Pool::global().reset_peak(); }

void release_cached_memory() {
  Pool::global().release_cache();
  internal::cuda::release_cached();
}

void set_memory_cache_limit(int64_t bytes) {
  if (bytes < 0) {
    internal::fail_argument("set_memory_cache_limit: %d is negative; 0 turns the cache off", bytes);
  }
  Pool::global().set_limit(bytes);
}

}  // namespace shardtensor
