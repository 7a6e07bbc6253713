#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/planner/plan_cache_stats.h"
#include "shardtensor/planner/routes/plan.h"
#include "shardtensor/planner/routes/plan_key.h"

namespace shardtensor::internal {

/// A bounded cache of the most recently used routes. Thread-safe.
class PlanCache {
 public:
  explicit PlanCache(size_t capacity) : routes_(capacity) {}

  /// Returns the cache that `plan_cache_stats` reports on.
  static PlanCache& global();

  std::shared_ptr<const RedistributionRoute> get(const PlanKey& key, bool* was_cached = nullptr);
  /// Counts a hit for a caller that has reused what it made from a route, without calling `get`.
  void count_hit() { hits_.fetch_add(1, std::memory_order_relaxed); }
  PlanCacheStats stats() const;

 private:
  mutable std::mutex mutex_;
  LruCache<PlanKey, std::shared_ptr<const RedistributionRoute>> routes_;
  std::atomic<int64_t> hits_ = 0;
  int64_t misses_ = 0;
};

}  // namespace shardtensor::internal
