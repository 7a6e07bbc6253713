#include "shardtensor/planner/routes/plan_cache.h"

namespace shardtensor {
namespace internal {

PlanCache& PlanCache::global() {
  // The cache is never destroyed, so that static objects may redistribute tensors in their
  // destructors.
  static PlanCache& cache = *new PlanCache(1024);
  return cache;
}

std::shared_ptr<const RedistributionRoute> PlanCache::get(const PlanKey& key, bool* was_cached) {
  const std::lock_guard lock(mutex_);
  bool is_hit = true;
  const auto& route = routes_.get(key, [&] {
    is_hit = false;
    ++misses_;
    return std::make_shared<const RedistributionRoute>(key);
  });
  if (is_hit) count_hit();
  if (was_cached != nullptr) *was_cached = is_hit;
  return route;
}

PlanCacheStats PlanCache::stats() const {
  const std::lock_guard lock(mutex_);
  return {hits_, misses_, static_cast<int64_t>(routes_.size())};
}

}  // namespace internal

PlanCacheStats plan_cache_stats() { return internal::PlanCache::global().stats(); }

}  // namespace shardtensor
