#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <utility>

namespace shardtensor::internal {

/// This list keeps the few entries that were used most recently. It is not thread-safe. An entry
/// stays valid until the next `add`.
template <typename Entry>
class LruList {
 public:
  explicit LruList(size_t capacity) : capacity_(capacity) {}

  /// Returns the first entry that `suits` accepts and marks it as used, or returns null.
  template <typename Suits>
  Entry* find(Suits suits) {
    const auto found = std::ranges::find_if(entries_, suits);
    if (found == entries_.end()) return nullptr;
    if (found != entries_.begin()) entries_.splice(entries_.begin(), entries_, found);
    return &*found;
  }

  Entry& add(Entry&& entry) {
    entries_.push_front(std::move(entry));
    if (entries_.size() > capacity_) entries_.pop_back();
    return entries_.front();
  }

 private:
  size_t capacity_;
  std::list<Entry> entries_;  // The most recently used entry comes first.
};

/// This cache keeps the few values that were asked for most recently, such as a library's plans. It
/// is not thread-safe.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : entries_(capacity) {}

  /// Returns the value for `key`, and calls `make` if there is none yet. The result stays valid
  /// until the next call.
  template <typename Make>
  Value& get(const Key& key, Make make) {
    auto* found = entries_.find([&](const auto& entry) { return entry.first == key; });
    return (found != nullptr ? *found : entries_.add({key, make()})).second;
  }

 private:
  LruList<std::pair<Key, Value>> entries_;
};

}  // namespace shardtensor::internal
