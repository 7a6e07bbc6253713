#include "shardtensor/collectives/algorithms/broadcast.h"

namespace shardtensor::internal {

void add_flat_broadcast(Schedule& schedule, const BroadcastCall& call, Fanout fanout) {
  const Participants& participants = call.participants;
  const int count = participants.size();
  // A rank's distance counts from the root, round the end of the list.
  const int distance = (participants.index - call.root + count) % count;
  const auto message_with = [&](int other) {
    return Message{participants.rank_at((call.root + other) % count), call.cells};
  };
  if (fanout == Fanout::kDirect) {
    CommPlan& plan = schedule.add_round("the root sends to every rank", count);
    for (int other = 1; distance == 0 && other < count; ++other)
      plan.sends.push_back(message_with(other));
    if (distance != 0) plan.receives.push_back(message_with(0));
    return;
  }
  for (int holders = 1; holders < count; holders *= 2) {
    CommPlan& plan =
        schedule.add_round("each rank that has the data sends them on, in a binomial tree", 1);
    if (distance < holders && distance + holders < count)
      plan.sends.push_back(message_with(distance + holders));
    if (distance >= holders && distance < 2 * holders)
      plan.receives.push_back(message_with(distance - holders));
  }
}

void add_hierarchical_broadcast(
    Schedule& schedule, const BroadcastCall& call, const HostGroups& groups,
    absl::FunctionRef<void(Schedule&, const BroadcastCall&)> between_hosts) {
  const Participants& participants = call.participants;
  const int root_host = groups.host_of[call.root];
  // The leaders are the root's lane, so MPI needs no other communicators than for an all-reduce.
  const int lane = groups.place_of[call.root] % groups.lanes;
  const auto leader_of = [&](int host) {
    return participants.rank_at(host == root_host ? call.root : groups.members[host][lane]);
  };
  auto leaders = std::make_shared<std::vector<int>>();
  for (int host = 0; host < groups.hosts(); ++host) leaders->push_back(leader_of(host));

  const int host = groups.host_of[participants.index];
  const BroadcastCall among_leaders = {{leaders, host}, root_host, call.cells};
  const bool is_leader = leader_of(host) == participants.own_rank();
  schedule.add_or_idle(is_leader, [&](Schedule& rounds) { between_hosts(rounds, among_leaders); });

  CommPlan& plan =
      schedule.add_round("one rank of each host sends to the others there", groups.most_on_a_host);
  if (!is_leader) return plan.receives.push_back({leader_of(host), call.cells});
  for (const int position : groups.members[host]) {
    if (position != participants.index)
      plan.sends.push_back({participants.rank_at(position), call.cells});
  }
}

}  // namespace shardtensor::internal
