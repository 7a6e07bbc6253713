#pragma once

#include <memory>
#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/collectives/backend.h"

namespace shardtensor::internal {

/// The participants of a collective, grouped by their hosts.
///
/// A *lane* is one participant of each host: lane 0 has the first of each, lane 1 the second, and
/// so on for as long as every host has one. The lanes divide the traffic between hosts.
struct HostGroups {
  int hosts() const { return static_cast<int>(members.size()); }

  /// For each host, the positions of its participants, in ascending order.
  std::vector<std::vector<int>> members;
  /// For each participant, its host and its place in that host's list.
  std::vector<int> host_of;
  std::vector<int> place_of;
  int lanes = 0;
  int most_on_a_host = 0;
};

/// What the selector knows of the connections between ranks. It is not thread-safe.
class Network {
 public:
  /// `backend` says whose own collectives may be used; Gloo's never are. `hosts` has a number for
  /// the host of each world rank. If it is empty, all ranks count as being on one host.
  explicit Network(Backend backend = Backend::kGloo, std::vector<int> hosts = {});

  Backend backend() const { return backend_; }
  const std::vector<int>& hosts() const { return hosts_; }
  /// Returns null if the participants are all on one host. The result is valid until the next call.
  const HostGroups* group_by_host(const Participants& participants) const;

 private:
  Backend backend_;
  std::vector<int> hosts_;
  // Grouping takes time in proportion to the participants, and lists of ranks are shared.
  mutable LruCache<std::shared_ptr<const std::vector<int>>, HostGroups> groups_{16};
};

}  // namespace shardtensor::internal
