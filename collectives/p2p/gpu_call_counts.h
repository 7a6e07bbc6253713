#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

namespace shardtensor::internal {

/// Counts the calls whose data a GPU carried. Each stands for a stream in both directions between
/// all members of its group, so that rejections and consistency checks see it. The counts are kept
/// by group, so a call takes no time in proportion to the members.
class GpuCallCounts {
 public:
  /// Returns the count of the groups that have these members. It stays at this address.
  uint64_t& count_for(std::vector<int> members) {
    std::ranges::sort(members);
    return by_members_[members];
  }

  uint64_t calls_with(int peer) const {
    uint64_t calls = 0;
    for (const auto& [members, count] : by_members_)
      calls += std::ranges::binary_search(members, peer) ? count : 0;
    return calls;
  }

  /// Whether this rank is in no group of GPUs on the channel.
  bool empty() const { return by_members_.empty(); }

 private:
  std::map<std::vector<int>, uint64_t> by_members_;
};

}  // namespace shardtensor::internal
