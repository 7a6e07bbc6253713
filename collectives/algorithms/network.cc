#include "shardtensor/collectives/algorithms/network.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

namespace shardtensor::internal {

Network::Network(Backend backend, std::vector<int> hosts)
    : backend_(backend), hosts_(std::move(hosts)) {
  if (std::ranges::adjacent_find(hosts_, std::not_equal_to()) == hosts_.end()) hosts_.clear();
}

const HostGroups* Network::group_by_host(const Participants& participants) const {
  if (hosts_.empty()) return nullptr;
  const auto& ranks =
      participants.first_replicas != nullptr ? participants.first_replicas : participants.ranks;
  const HostGroups& found = groups_.get(ranks, [&] {
    HostGroups groups;
    std::unordered_map<int, int> numbers;
    for (int position = 0; position < participants.size(); ++position) {
      const auto [entry, is_new] = numbers.try_emplace(hosts_[(*ranks)[position]], groups.hosts());
      if (is_new) groups.members.emplace_back();
      std::vector<int>& members = groups.members[entry->second];
      groups.host_of.push_back(entry->second);
      groups.place_of.push_back(static_cast<int>(members.size()));
      members.push_back(position);
    }
    const auto [fewest, most] = std::ranges::minmax(groups.members, {}, &std::vector<int>::size);
    groups.lanes = static_cast<int>(fewest.size());
    groups.most_on_a_host = static_cast<int>(most.size());
    return groups;
  });
  return found.hosts() > 1 ? &found : nullptr;
}

}  // namespace shardtensor::internal
