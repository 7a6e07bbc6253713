#pragma once

#include <utility>
#include <vector>

#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// A transport's pending requests. Slots are reused, so a steady state allocates nothing.
template <typename Entry>
class RequestTable {
 public:
  Transport::Request add(Entry entry) {
    if (free_.empty()) {
      entries_.push_back(std::move(entry));
      return static_cast<Transport::Request>(entries_.size() - 1);
    }
    const Transport::Request request = free_.back();
    free_.pop_back();
    entries_[request] = std::move(entry);
    return request;
  }

  bool empty() const { return free_.size() == entries_.size(); }
  Entry& operator[](Transport::Request request) { return entries_[request]; }

  void remove(Transport::Request request) {
    entries_[request] = Entry();
    free_.push_back(request);
  }

  /// Empties the table and returns its entries. Free slots come back as `Entry()`.
  std::vector<Entry> take_all() {
    free_.clear();
    return std::exchange(entries_, {});
  }

 private:
  std::vector<Entry> entries_;
  std::vector<Transport::Request> free_;
};

}  // namespace shardtensor::internal
