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
  const auto found = entries_.find(key);
  if (was_cached != nullptr) *was_cached = found != entries_.end();
  if (found != entries_.end()) {
    ++hits_;
    uses_.splice(uses_.begin(), uses_, found->second.use);
    return found->second.plan;
  }
  ++misses_;
  if (entries_.size() == capacity_) {
    entries_.erase(entries_.find(*uses_.back()));
    uses_.pop_back();
  }
  auto& [stored_key, entry] =
      *entries_.emplace(key, Entry{std::make_shared<RedistributionRoute>(key), {}}).first;
  entry.use = uses_.insert(uses_.begin(), &stored_key);
  return entry.plan;
}

PlanCacheStats PlanCache::stats() const {
  const std::lock_guard lock(mutex_);
  return {hits_, misses_, static_cast<int64_t>(entries_.size())};
}

}  // namespace internal

PlanCacheStats plan_cache_stats() { return internal::PlanCache::global().stats(); }

}  // namespace shardtensor
