#include "shardtensor/autograd/saved_fetches.h"

#include <algorithm>
#include <map>
#include <utility>

namespace shardtensor::internal {

SavedFetches::Sources SavedFetches::sources_of(const Node& node) {
  Sources sources;
  for (const std::shared_ptr<Saved>& saved : node.saved) {
    std::shared_ptr<SavedSource> source = saved != nullptr ? saved->source() : nullptr;
    if (source != nullptr && std::ranges::count(sources, source) == 0)
      sources.push_back(std::move(source));
  }
  return sources;
}

void SavedFetches::list_stretches(uint64_t last_serial) {
  std::map<uint64_t, Sources> by_serial;
  for (const auto& [node, uses] : nodes_) {
    if (node->serial > last_serial) continue;
    if (Sources sources = sources_of(*node); !sources.empty())
      by_serial[node->serial] = std::move(sources);
  }
  stretches_.clear();
  for (auto& [serial, sources] : by_serial) {
    if (stretches_.empty() || stretches_.back().sources != sources) {
      stretches_.push_back({serial, serial, std::move(sources)});
    } else {
      stretches_.back().last_serial = serial;
    }
  }
}

void SavedFetches::hold_only(Sources wanted) {
  for (const std::shared_ptr<SavedSource>& source : held_) {
    if (std::ranges::count(wanted, source) == 0) source->release();
  }
  held_ = std::move(wanted);
}

void SavedFetches::note_read(const Node& node) {
  const Sources own = sources_of(node);
  if (own.empty()) return;
  held_.insert(held_.end(), own.begin(), own.end());
  while (!stretches_.empty() && stretches_.back().first_serial > node.serial) stretches_.pop_back();
  // The nodes inside a checkpoint get their sources only when it runs again.
  if (stretches_.empty() || stretches_.back().last_serial < node.serial ||
      stretches_.back().sources != own)
    list_stretches(node.serial);
  Sources wanted = stretches_.back().first_serial < node.serial ? own : Sources();
  if (stretches_.size() > 1) {
    const Sources& next = stretches_[stretches_.size() - 2].sources;
    wanted.insert(wanted.end(), next.begin(), next.end());
  }
  hold_only(std::move(wanted));
  for (const std::shared_ptr<SavedSource>& source : held_) source->prefetch();
}

}  // namespace shardtensor::internal
