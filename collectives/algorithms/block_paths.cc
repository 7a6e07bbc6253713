#include "shardtensor/collectives/algorithms/block_paths.h"

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <optional>
#include <ranges>

namespace shardtensor::internal {
namespace {

using Hop = BlockRound::Hop;

// A function that appends a hop to or from `peer` for each block that `holder` starts with.
using AddHeld = absl::FunctionRef<void(std::vector<Hop>& hops, int peer, int holder)>;

// Appends rounds after which each of the `ranks` has what all of them hold. This rank is the holder
// `own`, or is idle if there is none.
void add_paths_among(BlockPaths& paths, std::span<const int> ranks, std::optional<int> own,
                     Fanout fanout, AddHeld add_held, const BlockRound& purposes) {
  const int count = static_cast<int>(ranks.size());
  if (fanout == Fanout::kDirect) {
    BlockRound& round = paths.emplace_back(purposes);
    round.most_peers = count;
    for (int other = 0; own && other < count; ++other) {
      add_held(round.sends, ranks[other], *own);
      add_held(round.receives, ranks[other], other);
    }
    return;
  }
  // Before each round, a rank has the blocks of `reach` consecutive holders, starting with itself.
  // It then receives those of the next run, from the rank that the run starts with.
  for (int reach = 1; reach < count; reach *= 2) {
    BlockRound& round = paths.emplace_back(purposes);
    for (int step = 0; own && step < std::min(reach, count - reach); ++step) {
      add_held(round.sends, ranks[(*own + count - reach) % count], (*own + step) % count);
      add_held(round.receives, ranks[(*own + reach) % count], (*own + reach + step) % count);
    }
  }
}

// Extends the last message instead if the two together form a box. Sender and receiver see the same
// boxes in the same order, so they merge alike.
void append_merging(std::vector<Message>& messages, int peer, const ArrayCells& cells) {
  if (!messages.empty() && messages.back().peer == peer &&
      messages.back().cells.array == cells.array) {
    Box& last = messages.back().cells.box;
    for (int dim = 0; dim < last.shape.size(); ++dim) {
      Box next = last;
      next.offset[dim] += last.shape[dim];
      next.shape[dim] = cells.box.shape[dim];
      if (next != cells.box) continue;
      last.shape[dim] += next.shape[dim];
      return;
    }
  }
  messages.push_back({peer, cells});
}

// Follows where this rank's partial result of each block is, through the rounds of a
// reduce-scatter.
class PartialResults {
 public:
  PartialResults(Schedule& schedule, const Participants& participants,
                 std::span<const Message> terms, std::span<const Message> own)
      : schedule_(schedule),
        rank_(participants.own_rank()),
        terms_(terms),
        per_block_(own.size()),
        places_(participants.size(), Place::kOwnTerm),
        accumulators_(terms.size()) {
    for (size_t cell = 0; cell < per_block_; ++cell)
      accumulators_[participants.index * per_block_ + cell] = own[cell].cells;
  }

  void add_round(const BlockRound& round, ReduceOp op) {
    CommPlan& plan = schedule_.add_round(round.scatter_purpose, round.most_peers, op);
    for (const Hop& hop : round.receives) add_send(plan, hop);
    // A rank that is its own peer puts its term in order among the others'.
    const bool is_own_peer = std::ranges::count(round.sends, rank_, &Hop::peer) != 0;
    for (const Hop& hop : round.sends) add_receive(plan, hop, is_own_peer);
    for (const Hop& hop : round.receives) places_[hop.block] = Place::kSent;
    for (const Hop& hop : round.sends) places_[hop.block] = Place::kAccumulator;
  }

 private:
  enum class Place : uint8_t {
    kOwnTerm,
    kArriving,  // The accumulator has had its first term in this round.
    kAccumulator,
    kSent,
  };

  void for_each_cell(int block, absl::FunctionRef<void(size_t)> fn) const {
    for (size_t cell = block * per_block_; cell < (block + 1) * per_block_; ++cell) {
      if (!terms_[cell].cells.box.empty()) fn(cell);
    }
  }

  const ArrayCells& accumulator(size_t cell) {
    if (!accumulators_[cell]) accumulators_[cell] = schedule_.add_scratch(terms_[cell].cells);
    return *accumulators_[cell];
  }

  void add_send(CommPlan& plan, const Hop& hop) {
    const bool is_accumulated = places_[hop.block] == Place::kAccumulator;
    if (hop.peer == rank_ && is_accumulated) return;
    for_each_cell(hop.block, [&](size_t cell) {
      plan.sends.push_back({hop.peer, is_accumulated ? accumulator(cell) : terms_[cell].cells});
    });
  }

  void add_receive(CommPlan& plan, const Hop& hop, bool is_own_peer) {
    Place& place = places_[hop.block];
    if (hop.peer == rank_ && place == Place::kAccumulator) return;
    const bool copies_own_term = place == Place::kOwnTerm && !is_own_peer;
    const bool combines =
        copies_own_term || place == Place::kArriving || place == Place::kAccumulator;
    for_each_cell(hop.block, [&](size_t cell) {
      if (copies_own_term) plan.copies.push_back({terms_[cell].cells, accumulator(cell)});
      plan.receives.push_back({hop.peer, accumulator(cell), combines});
    });
    if (place != Place::kAccumulator) place = Place::kArriving;
  }

  Schedule& schedule_;
  int rank_;
  std::span<const Message> terms_;
  size_t per_block_;
  std::vector<Place> places_;
  std::vector<std::optional<ArrayCells>> accumulators_;
};

}  // namespace

BlockPaths flat_paths(const Participants& participants, Fanout fanout) {
  BlockPaths paths;
  add_paths_among(
      paths, *participants.ranks, participants.index, fanout,
      [](std::vector<Hop>& hops, int peer, int holder) { hops.push_back({peer, holder}); },
      fanout == Fanout::kDirect
          ? BlockRound{"each rank sends its block to all the others",
                       "each rank fetches the terms of its block", 1}
          : BlockRound{"each rank passes on the blocks that it has, by Bruck's algorithm",
                       "each rank passes on half of its terms, by Bruck's algorithm", 1});
  return paths;
}

BlockPaths hierarchical_paths(const Participants& participants, const HostGroups& groups,
                              Fanout between_hosts) {
  const std::vector<int>& neighbors = groups.members[groups.host_of[participants.index]];
  const int place = groups.place_of[participants.index];
  const int lane = place % groups.lanes;
  const bool is_in_lane = place < groups.lanes;
  // A lane also carries the blocks of the ranks that are left over on the fuller hosts.
  const auto add_blocks = [&](std::vector<Hop>& hops, int peer, int host, int of_lane) {
    const std::vector<int>& members = groups.members[host];
    for (size_t at = of_lane; at < members.size(); at += groups.lanes)
      hops.push_back({peer, members[at]});
  };

  BlockPaths paths;
  if (groups.most_on_a_host > groups.lanes) {
    BlockRound& round = paths.emplace_back(
        BlockRound{"the extra ranks of fuller hosts hand their blocks to others there",
                   "the extra ranks of fuller hosts fetch their results", groups.most_on_a_host});
    if (!is_in_lane)
      round.sends.push_back({participants.rank_at(neighbors[lane]), participants.index});
    for (size_t at = place + groups.lanes; is_in_lane && at < neighbors.size(); at += groups.lanes)
      round.receives.push_back({participants.rank_at(neighbors[at]), neighbors[at]});
  }

  std::vector<int> lane_ranks;
  lane_ranks.reserve(groups.hosts());
  for (const std::vector<int>& members : groups.members)
    lane_ranks.push_back(participants.rank_at(members[lane]));
  add_paths_among(
      paths, lane_ranks,
      is_in_lane ? std::optional(groups.host_of[participants.index]) : std::nullopt, between_hosts,
      [&](std::vector<Hop>& hops, int peer, int host) { add_blocks(hops, peer, host, lane); },
      {"ranks in the same place on each host exchange blocks",
       "ranks in the same place on each host exchange partial results", 1});

  BlockRound& round = paths.emplace_back(BlockRound{
      "the ranks of each host share what they have",
      "each rank fetches the terms of some blocks from its host", groups.most_on_a_host});
  for (int at = 0; at < std::ssize(neighbors); ++at) {
    const int peer = participants.rank_at(neighbors[at]);
    for (int host = 0; host < groups.hosts(); ++host) {
      if (is_in_lane) add_blocks(round.sends, peer, host, lane);
      if (at < groups.lanes) add_blocks(round.receives, peer, host, at);
    }
  }
  return paths;
}

void add_all_gather(Schedule& schedule, const BlockPaths& paths, const Participants& participants,
                    std::span<const Message> own, std::span<const Message> all) {
  const size_t per_block = all.size() / participants.size();
  const auto block_at = [&](int block) { return all.subspan(block * per_block, per_block); };
  // In a single round, the rank's own copy overlaps with the messages. Otherwise it comes first.
  const bool sends_to_itself = paths.size() == 1 && !own.empty();
  for (const BlockRound& round : paths) {
    CommPlan& plan = schedule.add_round(round.gather_purpose, round.most_peers);
    const auto add = [&](std::vector<Message>& messages, int peer, std::span<const Message> block) {
      if (peer == participants.own_rank() && !sends_to_itself) return;
      for (const Message& part : block) {
        if (part.cells.box.empty()) continue;
        sends_to_itself ? messages.push_back({peer, part.cells})
                        : append_merging(messages, peer, part.cells);
      }
    };
    for (size_t cell = 0; &round == paths.data() && !sends_to_itself && cell < own.size(); ++cell)
      plan.copies.push_back({own[cell].cells, block_at(participants.index)[cell].cells});
    for (const Hop& hop : round.sends)
      add(plan.sends, hop.peer, sends_to_itself ? own : block_at(hop.block));
    for (const Hop& hop : round.receives) add(plan.receives, hop.peer, block_at(hop.block));
  }
}

void add_reduce_scatter(Schedule& schedule, const BlockPaths& paths,
                        const Participants& participants, ReduceOp op,
                        std::span<const Message> terms, std::span<const Message> own) {
  PartialResults results(schedule, participants, terms, own);
  for (const BlockRound& round : std::views::reverse(paths)) results.add_round(round, op);
}

}  // namespace shardtensor::internal
