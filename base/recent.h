#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <utility>

namespace shardtensor::internal {

/// The few values last asked for, such as a library's plans. Not thread-safe.
template <typename Key, typename Value>
class Recent {
 public:
  explicit Recent(size_t capacity) : capacity_(capacity) {}

  /// Calls `make` if there is none for `key`. The result stays valid until the next call.
  template <typename Make>
  Value& get(const Key& key, Make make) {
    const auto found = std::ranges::find(entries_, key, &std::pair<Key, Value>::first);
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.emplace_front(key, make());
      if (entries_.size() > capacity_) entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  size_t capacity_;
  std::list<std::pair<Key, Value>> entries_;  // Latest first.
};

}  // namespace shardtensor::internal
