#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "shardtensor/planner/plan_cache_stats.h"
#include "shardtensor/planner/routes/plan.h"
#include "shardtensor/planner/routes/plan_key.h"

namespace shardtensor::internal {

/// A bounded cache of the most recently used routes. Thread-safe.
///
/// It has a hash index, since `LruCache` searches a list, which takes microseconds at 1,024
/// entries.
class PlanCache {
 public:
  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  /// Returns the cache that `plan_cache_stats` reports on.
  static PlanCache& global();

  std::shared_ptr<const RedistributionRoute> get(const PlanKey& key, bool* was_cached = nullptr);
  /// Counts a hit for a caller that has reused what it made from a route, without calling `get`.
  void count_hit() { hits_.fetch_add(1, std::memory_order_relaxed); }
  PlanCacheStats stats() const;

 private:
  struct KeyHash {
    size_t operator()(const PlanKey& key) const { return key.hash(); }
  };

  struct Entry {
    std::shared_ptr<const RedistributionRoute> plan;
    std::list<const PlanKey*>::iterator use;
  };

  size_t capacity_;
  mutable std::mutex mutex_;
  std::unordered_map<PlanKey, Entry, KeyHash> entries_;
  std::list<const PlanKey*> uses_;  // The most recently used comes first.
  std::atomic<int64_t> hits_ = 0;
  int64_t misses_ = 0;
};

}  // namespace shardtensor::internal
