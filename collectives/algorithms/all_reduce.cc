#include "shardtensor/collectives/algorithms/all_reduce.h"

#include <algorithm>
#include <bit>
#include <optional>

namespace shardtensor::internal {
namespace {

ArrayCells share_of(const ArrayCells& cells, int shares, int index) {
  return {cells.array, part_of(cells.box, dim_to_split(cells.box.shape, shares), shares, index)};
}

std::vector<Message> all_shares_of(const ArrayCells& cells, const Participants& participants) {
  std::vector<Message> shares;
  shares.reserve(participants.size());
  for (int index = 0; index < participants.size(); ++index)
    shares.push_back({participants.rank_at(index), share_of(cells, participants.size(), index)});
  return shares;
}

void add_unless_empty(std::vector<Message>& messages, const Message& message) {
  if (!message.cells.box.empty()) messages.push_back(message);
}

}  // namespace

void add_one_round_all_reduce(Schedule& schedule, const AllReduceCall& call) {
  CommPlan& plan =
      schedule.add_round("each rank fetches all the terms", call.participants.size(), call.op);
  for (const int rank : *call.participants.ranks) {
    plan.sends.push_back({rank, call.from});
    plan.receives.push_back({rank, call.to, /*combines=*/!plan.receives.empty()});
  }
}

// The doubling needs a power of two. So the first ranks form as many pairs as there are ranks too
// many, and the second of each pair hands over its term and waits for the result.
void add_recursive_doubling(Schedule& schedule, const AllReduceCall& call) {
  const Participants& participants = call.participants;
  const int index = participants.index;
  const auto doublers = std::bit_floor(static_cast<unsigned>(participants.size()));
  const int pairs = participants.size() - static_cast<int>(doublers);
  const bool is_paired = index < 2 * pairs;
  const bool waits = is_paired && index % 2 == 1;
  const int doubler = is_paired ? index / 2 : index - pairs;

  // Partial results alternate between two places, so that the last one lands in `call.to`. Both
  // ranks of an exchange take the lower one's term first.
  int reductions_left = std::countr_zero(doublers) + (is_paired ? 1 : 0);
  ArrayCells current = call.from;
  std::optional<ArrayCells> spare;
  const auto reduce_with = [&](CommPlan& plan, int other) {
    const bool uses_spare = --reductions_left % 2 == 1;
    if (uses_spare && !spare) spare = schedule.add_scratch(call.to);
    plan.sends.push_back({participants.own_rank(), current});
    current = uses_spare ? *spare : call.to;
    plan.receives = {{participants.rank_at(std::min(index, other)), current},
                     {participants.rank_at(std::max(index, other)), current, /*combines=*/true}};
  };

  if (pairs > 0) {
    CommPlan& plan = schedule.add_round("some ranks fetch a neighbour's term", 1, call.op);
    if (waits) plan.sends.push_back({participants.rank_at(index - 1), call.from});
    if (is_paired && !waits) reduce_with(plan, index + 1);
  }
  for (int distance = 1; distance < static_cast<int>(doublers); distance *= 2) {
    CommPlan& plan = schedule.add_round(
        "pairs of ranks exchange partial results, by recursive doubling", 1, call.op);
    if (waits) continue;
    const int partner = doubler ^ distance;
    const int other = partner < pairs ? 2 * partner : partner + pairs;
    plan.sends.push_back({participants.rank_at(other), current});
    reduce_with(plan, other);
  }
  if (pairs > 0) {
    CommPlan& plan = schedule.add_round("those neighbours fetch the result", 1);
    if (is_paired)
      (waits ? plan.receives : plan.sends).push_back({participants.rank_at(index ^ 1), call.to});
  }
}

void add_all_reduce_in_shares(Schedule& schedule, const AllReduceCall& call, Fanout fanout) {
  const BlockPaths paths = flat_paths(call.participants, fanout);
  const std::vector<Message> results = all_shares_of(call.to, call.participants);
  add_reduce_scatter(schedule, paths, call.participants, call.op,
                     all_shares_of(call.from, call.participants),
                     {&results[call.participants.index], 1});
  add_all_gather(schedule, paths, call.participants, {}, results);
}

void add_hierarchical_all_reduce(
    Schedule& schedule, const AllReduceCall& call, const HostGroups& groups,
    absl::FunctionRef<void(Schedule&, const AllReduceCall&)> between_hosts) {
  const Participants& participants = call.participants;
  const int host = groups.host_of[participants.index];
  const std::vector<int>& neighbors = groups.members[host];
  const int place = groups.place_of[participants.index];
  const bool is_in_lane = place < groups.lanes;
  const int lane = is_in_lane ? place : 0;
  const auto share = [&](const ArrayCells& cells, int of_lane) {
    return share_of(cells, groups.lanes, of_lane);
  };

  auto lane_ranks = std::make_shared<std::vector<int>>();
  for (const std::vector<int>& members : groups.members)
    lane_ranks->push_back(participants.rank_at(members[lane]));
  AllReduceCall in_lane = {
      {lane_ranks, host}, call.op, share(call.from, lane), share(call.to, lane)};
  const bool has_terms_to_fetch = is_in_lane && neighbors.size() > 1;
  if (has_terms_to_fetch) in_lane.from = schedule.add_scratch(in_lane.from);

  CommPlan& reduction = schedule.add_round("each rank fetches the terms of a share from its host",
                                           groups.most_on_a_host, call.op);
  for (int at = 0; neighbors.size() > 1 && at < std::ssize(neighbors); ++at) {
    const int peer = participants.rank_at(neighbors[at]);
    if (at < groups.lanes) add_unless_empty(reduction.sends, {peer, share(call.from, at)});
    if (is_in_lane) add_unless_empty(reduction.receives, {peer, in_lane.from, at > 0});
  }

  schedule.add_or_idle(is_in_lane, [&](Schedule& rounds) { between_hosts(rounds, in_lane); });

  CommPlan& gathering =
      schedule.add_round("the ranks of each host exchange their shares", groups.most_on_a_host);
  for (int at = 0; at < std::ssize(neighbors); ++at) {
    if (at == place) continue;
    const int peer = participants.rank_at(neighbors[at]);
    if (is_in_lane) add_unless_empty(gathering.sends, {peer, in_lane.to});
    if (at < groups.lanes) add_unless_empty(gathering.receives, {peer, share(call.to, at)});
  }
}

}  // namespace shardtensor::internal
