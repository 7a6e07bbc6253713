#pragma once

#include <cstdint>

namespace shardtensor {

struct PlanCacheStats {
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t entries = 0;
};

/// Returns the plan cache's counts for the whole process. Any thread may call it. Plans depend on
/// meshes and placements but not on sizes, and the cache keeps the 1,024 most recently used.
PlanCacheStats plan_cache_stats();

}  // namespace shardtensor
