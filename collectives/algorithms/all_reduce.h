#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/collectives/algorithms/block_paths.h"

namespace shardtensor::internal {

/// The arguments of an all-reduce. Each algorithm below appends its rounds to a schedule, and gives
/// all participants the same bits.
struct AllReduceCall {
  Participants participants;
  ReduceOp op;
  ArrayCells from;
  ArrayCells to;
};

// The next two send their messages even if the cells are empty, so they also serve as barriers.

/// Every rank fetches all the terms, and reduces them in the participants' order.
void add_one_round_all_reduce(Schedule& schedule, const AllReduceCall& call);
void add_recursive_doubling(Schedule& schedule, const AllReduceCall& call);

/// Each rank reduces a share of the cells, and the ranks then gather the shares.
void add_all_reduce_in_shares(Schedule& schedule, const AllReduceCall& call, Fanout fanout);

/// Each host reduces one share for each lane, and `between_hosts` appends an all-reduce of one such
/// share within its lane. The ranks of each host then gather the shares.
void add_hierarchical_all_reduce(
    Schedule& schedule, const AllReduceCall& call, const HostGroups& groups,
    absl::FunctionRef<void(Schedule&, const AllReduceCall&)> between_hosts);

}  // namespace shardtensor::internal
