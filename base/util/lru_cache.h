#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <utility>

namespace shardtensor::internal {

/// The few entries last used. Not thread-safe. An entry stays valid until the next `add`.
template <typename Entry>
class LruList {
 public:
  explicit LruList(size_t capacity) : capacity_(capacity) {}

  /// Null if none `suits`.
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
  std::list<Entry> entries_;  // Latest first.
};

/// The few values last asked for, such as a library's plans. Not thread-safe.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : entries_(capacity) {}

  /// Calls `make` if there is none for `key`. The result stays valid until the next call.
  template <typename Make>
  Value& get(const Key& key, Make make) {
    auto* found = entries_.find([&](const auto& entry) { return entry.first == key; });
    return (found != nullptr ? *found : entries_.add({key, make()})).second;
  }

 private:
  LruList<std::pair<Key, Value>> entries_;
};

}  // namespace shardtensor::internal
