#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/collectives/algorithms/block_paths.h"

namespace shardtensor::internal {

/// The arguments of a broadcast. The root reads its `cells`, and the other ranks write theirs.
struct BroadcastCall {
  Participants participants;
  int root;
  ArrayCells cells;
};

/// Appends the rounds of a broadcast. The logarithmic form is a binomial tree.
void add_flat_broadcast(Schedule& schedule, const BroadcastCall& call, Fanout fanout);

/// `between_hosts` appends a broadcast among one leader of each host, and each leader then sends to
/// the other ranks of its host.
void add_hierarchical_broadcast(
    Schedule& schedule, const BroadcastCall& call, const HostGroups& groups,
    absl::FunctionRef<void(Schedule&, const BroadcastCall&)> between_hosts);

}  // namespace shardtensor::internal
