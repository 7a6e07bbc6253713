#include "shardtensor/collectives/algorithms/selector.h"

#include <utility>

#include "shardtensor/collectives/algorithms/all_reduce.h"
#include "shardtensor/collectives/algorithms/broadcast.h"
#include "shardtensor/collectives/algorithms/native.h"

namespace shardtensor::internal {
namespace {

// Up to this many bytes, summed over all pairs of ranks, a second round costs more than it saves.
constexpr int64_t kMostBytesInOneRound = 128 << 10;
// Recursive doubling sends all the cells in each of its rounds, so it only suits this many bytes.
constexpr int64_t kMostBytesToDouble = 8 << 10;
// Messages shorter than this cost more in latency than in bandwidth.
constexpr int64_t kShortMessageBytes = 8 << 10;

// Chooses how `ranks` reach each other with blocks that total `bytes`. At most `few` ranks always
// do so directly.
Fanout fanout_for(int ranks, int64_t bytes, int few = kFewRanks) {
  const bool is_short = bytes <= kSmallCollectiveBytes || bytes / ranks < kShortMessageBytes;
  return ranks > few && is_short ? Fanout::kLogarithmic : Fanout::kDirect;
}

void note_fanout(Schedule& schedule, Fanout fanout) {
  if (fanout == Fanout::kLogarithmic) schedule.algorithm = "logarithmic";
}

void add_native(Schedule& schedule, const char* purpose, const CommPlan& plan) {
  schedule.rounds.push_back({purpose, plan, describe_native_call(schedule, plan)});
  schedule.algorithm = "native";
}

// MPI hangs or overwrites memory if its ranks disagree, and cannot be stopped. So the ranks first
// compare their headers in a barrier, and go from there straight into the call.
void add_mpi_call(Schedule& schedule, const char* purpose, const CommPlan& plan,
                  const ArrayCells& cells) {
  const ArrayCells nothing = {schedule.array_of(cells),
                              whole(Shape::filled(cells.box.shape.size(), 0))};
  const size_t first = schedule.rounds.size();
  add_recursive_doubling(schedule, {plan.participants, ReduceOp::kSum, nothing, nothing});
  for (size_t round = first; round < schedule.rounds.size(); ++round) {
    schedule.rounds[round].purpose = "the ranks check that they all make this call";
    schedule.rounds[round].runs_on = true;
  }
  add_native(schedule, purpose, plan);
}

CommPlan plan_of(const BroadcastCall& call) {
  CommPlan plan = {
      .pattern = Pattern::kBroadcast, .participants = call.participants, .root = call.root};
  (call.participants.index == call.root ? plan.sends : plan.receives)
      .push_back({call.participants.rank_at(call.root), call.cells});
  return plan;
}

class Selector {
 public:
  Selector(const CommPlan& plan, const Network& network, Schedule& schedule)
      : plan_(plan),
        participants_(plan.participants),
        backend_(participants_.size() > 1 ? network.backend() : Backend::kGloo),
        network_(network),
        schedule_(schedule) {}

  void exchange_blocks() {
    const bool gathers = plan_.pattern == Pattern::kAllGather;
    int64_t bytes = 0;
    for (const Message& part : gathers ? plan_.receives : plan_.sends)
      bytes += schedule_.bytes_of(part.cells);
    if (nccl_takes(bytes, !gathers) && is_worth_padding(bytes))
      return add_native(schedule_, gathers ? "ncclAllGather runs" : "ncclReduceScatter runs",
                        plan_);

    const HostGroups* groups = hosts_if_large(bytes);
    BlockPaths paths;
    if (is_hierarchy(groups)) {
      paths = hierarchical_paths(participants_, *groups,
                                 fanout_for(groups->hosts(), bytes / groups->lanes));
      schedule_.algorithm = "hierarchical";
    } else {
      const Fanout fanout = fanout_for(participants_.size(), bytes);
      paths = flat_paths(participants_, fanout);
      note_fanout(schedule_, fanout);
    }
    gathers ? add_all_gather(schedule_, paths, participants_, plan_.sends, plan_.receives)
            : add_reduce_scatter(schedule_, paths, participants_, plan_.op, plan_.sends,
                                 plan_.receives);
  }

  void all_reduce() {
    const AllReduceCall call = {participants_, plan_.op, plan_.sends[0].cells,
                                plan_.receives[0].cells};
    const int64_t bytes = schedule_.bytes_of(call.from);
    if (nccl_takes(bytes, /*reduces=*/true))
      return add_native(schedule_, "ncclAllReduce runs", plan_);
    const HostGroups* groups = hosts_if_large(bytes);
    if (groups == nullptr) return add_flat_all_reduce(schedule_, call, bytes);
    if (!is_hierarchy(groups)) return add_all_reduce_between_hosts(schedule_, call, bytes);
    // The shares differ a little in size, but all lanes have to take the same number of rounds.
    add_hierarchical_all_reduce(
        schedule_, call, *groups, [&](Schedule& schedule, const AllReduceCall& in_lane) {
          add_all_reduce_between_hosts(schedule, in_lane, bytes / groups->lanes);
        });
    schedule_.algorithm = "hierarchical";
  }

  void broadcast() {
    const bool is_root = participants_.index == plan_.root;
    const BroadcastCall call = {participants_, plan_.root,
                                (is_root ? plan_.sends : plan_.receives)[0].cells};
    const int64_t bytes = schedule_.bytes_of(call.cells);
    const HostGroups* groups = hosts_if_large(bytes);
    if (nccl_takes(bytes, /*reduces=*/false)) {
      add_native(schedule_, "ncclBroadcast runs", plan_of(call));
    } else if (is_hierarchy(groups)) {
      add_hierarchical_broadcast(schedule_, call, *groups,
                                 [&](Schedule& schedule, const BroadcastCall& among_leaders) {
                                   add_broadcast_between_hosts(schedule, among_leaders);
                                 });
      schedule_.algorithm = "hierarchical";
    } else if (groups != nullptr) {
      add_broadcast_between_hosts(schedule_, call);
    } else {
      // The ranks of one host all read large data from the root's memory at once.
      const bool is_direct = participants_.size() <= kFewRanks || bytes > kSmallCollectiveBytes;
      const Fanout fanout = is_direct ? Fanout::kDirect : Fanout::kLogarithmic;
      add_flat_broadcast(schedule_, call, fanout);
      note_fanout(schedule_, fanout);
    }
    if (is_root && !plan_.receives.empty()) add_own_copy(call.cells, plan_.receives[0].cells);
  }

 private:
  bool nccl_takes(int64_t bytes, bool reduces) const {
    return backend_ == Backend::kNccl && bytes > 0 &&
           (!reduces || nccl_form(schedule_.dtype_of(plan_.sends[0].cells), plan_.op));
  }

  // NCCL's blocks are of one size, so very uneven ones would move mostly padding.
  bool is_worth_padding(int64_t bytes) const {
    const int64_t padded =
        describe_native_call(schedule_, plan_).block_bytes * participants_.size();
    return padded <= kSmallCollectiveBytes || padded - bytes <= bytes / 2;
  }

  // Returns null if the collective is small or within one host.
  const HostGroups* hosts_if_large(int64_t bytes) const {
    return bytes > kSmallCollectiveBytes ? network_.group_by_host(participants_) : nullptr;
  }

  static bool is_hierarchy(const HostGroups* groups) {
    return groups != nullptr && groups->most_on_a_host > 1;
  }

  static void add_flat_all_reduce(Schedule& schedule, const AllReduceCall& call, int64_t bytes) {
    const int ranks = call.participants.size();
    if (ranks == 1 || (ranks <= kFewRanks && bytes <= kMostBytesInOneRound / ranks / ranks))
      return add_one_round_all_reduce(schedule, call);
    // Shares take two sets of rounds, so half as many ranks count as few.
    const Fanout fanout = fanout_for(ranks, bytes, kFewRanks / 2);
    bytes <= kMostBytesToDouble ? add_recursive_doubling(schedule, call)
                                : add_all_reduce_in_shares(schedule, call, fanout);
    note_fanout(schedule, fanout);
  }

  // The next two functions are for participants that each have a host of their own.

  void add_all_reduce_between_hosts(Schedule& schedule, const AllReduceCall& call,
                                    int64_t bytes) const {
    if (backend_ != Backend::kMpi || bytes <= kSmallCollectiveBytes ||
        !mpi_form(schedule.dtype_of(call.from), call.op))
      return add_flat_all_reduce(schedule, call, bytes);
    add_mpi_call(schedule, "MPI_Iallreduce runs between the hosts",
                 plan_all_reduce(call.participants, call.op, call.from, call.to), call.from);
  }

  void add_broadcast_between_hosts(Schedule& schedule, const BroadcastCall& call) const {
    if (backend_ == Backend::kMpi)
      return add_mpi_call(schedule, "MPI_Ibcast runs between the hosts", plan_of(call), call.cells);
    add_flat_broadcast(schedule, call, Fanout::kLogarithmic);
    note_fanout(schedule, Fanout::kLogarithmic);
  }

  // As a message to the rank itself, the copy overlaps with the other messages.
  void add_own_copy(const ArrayCells& from, const ArrayCells& to) {
    Round& last = schedule_.rounds.back();
    if (last.native) return last.plan.copies.push_back({from, to});
    last.plan.sends.push_back({participants_.own_rank(), from});
    last.plan.receives.push_back({participants_.own_rank(), to});
  }

  const CommPlan& plan_;
  const Participants& participants_;
  Backend backend_;
  const Network& network_;
  Schedule& schedule_;
};

}  // namespace

Schedule select_algorithm(const CommPlan& plan, const Network& network, Arrays arrays) {
  Schedule schedule(arrays);
  switch (plan.pattern) {
    case Pattern::kSparse:
      schedule.rounds.push_back({"each rank fetches what it needs and does not hold", plan});
      break;
    case Pattern::kAllGather:
    case Pattern::kReduceScatter:
      Selector(plan, network, schedule).exchange_blocks();
      break;
    case Pattern::kAllReduce:
      Selector(plan, network, schedule).all_reduce();
      break;
    case Pattern::kBroadcast:
      Selector(plan, network, schedule).broadcast();
      break;
  }
  return schedule;
}

}  // namespace shardtensor::internal
