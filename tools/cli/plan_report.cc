#include "tools/cli/plan_report.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/algorithms/selector.h"
#include "shardtensor/collectives/p2p/message_sizes.h"
#include "shardtensor/collectives/transports/gloo/gloo_transport.h"
#include "shardtensor/planner/routes/redistribution_route.h"

namespace shardtensor::tools {
namespace {

using internal::Layout;
using internal::Round;
using internal::Schedule;

constexpr int64_t kMaxBoxes = 50000000;

int64_t checked_sum(int64_t a, int64_t b) {
  if (a > INT64_MAX - b)
    internal::fail_argument("plan: the bytes overflow 64 bits; use a smaller shape");
  return a + b;
}

int64_t shard_bytes(const Layout& layout, int rank, DType dtype) {
  return layout.box_at(layout.topology().coordinate_at(rank)).shape.numel() * item_size(dtype);
}

std::vector<int> consecutive_hosts(int ranks, int ranks_per_host) {
  std::vector<int> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / ranks_per_host;
  return hosts;
}

// This class goes through every rank's rounds, as the route and the selector give them to a real
// job, and adds them up in a report.
class PlanCounter {
 public:
  explicit PlanCounter(PlanReport& report)
      : report_(report),
        ranks_(report.source.topology().size()),
        dtype_(internal::carrying_dtype(report.dtype, report.source, report.target)),
        network_(report.backend, consecutive_hosts(ranks_, report.ranks_per_host)),
        // The bound on staging uses Gloo's chunks, which are larger than MPI's.
        sizes_(internal::kGlooTraits, ranks_),
        messages_sent_(ranks_),
        temporary_bytes_(ranks_) {}

  void count() {
    count_move(report_.source, report_.target, std::vector<int64_t>(ranks_));
    for (auto& [order, step] : steps_) {
      if (step.messages > 0 || step.bytes > 0) report_.steps.push_back(std::move(step));
    }
    if (report_.steps.empty()) report_.steps.push_back(std::move(steps_.begin()->second));
    report_.most_messages_sent = std::ranges::max(messages_sent_);
    for (int rank = 0; rank < ranks_; ++rank) {
      const auto both_shards = [&](DType dtype) {
        return checked_sum(shard_bytes(report_.source, rank, dtype),
                           shard_bytes(report_.target, rank, dtype));
      };
      const int64_t shards = both_shards(report_.dtype);
      const int64_t widened = dtype_ != report_.dtype ? both_shards(dtype_) : 0;
      report_.tensor_bytes = std::max(report_.tensor_bytes, shards);
      report_.peak_bytes = std::max(
          report_.peak_bytes, checked_sum(checked_sum(shards, widened), temporary_bytes_[rank]));
    }
  }

 private:
  // The move runs while each rank holds its entry of `held` in intermediate shards.
  void count_move(const Layout& source, const Layout& target, std::vector<int64_t> held) {
    const internal::RedistributionRoute route(internal::PlanKey(source, target));
    if (const std::optional<Layout> between =
            route.intermediate(source, target, item_size(dtype_))) {
      for (int rank = 0; rank < ranks_; ++rank)
        held[rank] = checked_sum(held[rank], shard_bytes(*between, rank, dtype_));
      count_move(source, *between, held);
      return count_move(*between, target, held);
    }
    ++stage_;
    const std::array arrays = {internal::Region{.dtype = dtype_},
                               internal::Region{.dtype = dtype_}};
    for (int rank = 0; rank < ranks_; ++rank) {
      const internal::CommPlan plan = route.bind(source, target, rank).plan;
      const Schedule schedule = internal::select_algorithm(plan, network_, arrays);
      limit_work(rank, plan, schedule);
      const internal::Coordinate place = source.topology().coordinate_at(rank);
      const std::array origins = {source.box_at(place).offset, target.box_at(place).offset};
      int64_t staging = 0;
      for (size_t index = 0; index < schedule.rounds.size(); ++index) {
        const Round& round = schedule.rounds[index];
        PlanReport::Step& step = step_for(index, schedule);
        round.native ? add_native(*round.native, step)
                     : add_sends(rank, round, schedule, origins, step);
        staging = std::max(staging, staging_for(rank, round, schedule));
      }
      temporary_bytes_[rank] =
          std::max(temporary_bytes_[rank],
                   checked_sum(checked_sum(held[rank], schedule.scratch_bytes()), staging));
    }
  }

  void limit_work(int rank, const internal::CommPlan& plan, const Schedule& schedule) {
    int64_t sent = 0;
    for (const Round& round : schedule.rounds) sent += std::ssize(round.plan.sends);
    const int64_t boxes = std::max({sent, std::ssize(plan.sends), std::ssize(plan.receives)});
    boxes_ += boxes;
    if ((rank == 0 ? boxes * ranks_ : boxes_) <= kMaxBoxes) return;
    internal::fail_argument(
        "plan: this move sends more than %d boxes, too many to go through; use a smaller --mesh",
        kMaxBoxes);
  }

  // Ranks along different lines of the mesh may lie differently on the hosts, and so take different
  // steps at the same point.
  PlanReport::Step& step_for(size_t index, const Schedule& schedule) {
    const Round& round = schedule.rounds[index];
    PlanReport::Step& step = steps_[{stage_, index, round.purpose}];
    if (step.description.empty()) step = {round.purpose, schedule.algorithm};
    const bool combines = std::ranges::any_of(round.plan.receives, [](const auto& receive) {
      return receive.combines && !receive.cells.box.empty();
    });
    if (combines && step.description == round.purpose)
      step.description += ", taking their " + to_string(round.plan.op);
    return step;
  }

  bool share_a_host(int a, int b) const {
    return a / report_.ranks_per_host == b / report_.ranks_per_host;
  }

  void add(PlanReport::Step& step, bool is_within_host, PlanReport::Count more) {
    checked_sum(report_.total().bytes, more.bytes);
    PlanReport::Count& count = is_within_host ? report_.within_hosts : report_.between_hosts;
    count = {count.messages + more.messages, count.bytes + more.bytes};
    step.messages += more.messages;
    step.bytes += more.bytes;
  }

  void add_native(const internal::NativeCollective& call, PlanReport::Step& step) {
    const std::vector<int>& ranks = *call.participants.ranks;
    add(step, share_a_host(ranks.front(), ranks.back()), {0, call.traffic.bytes_sent});
  }

  // A round lists the boxes for one peer one after another.
  void add_sends(int rank, const Round& round, const Schedule& schedule,
                 const std::array<Shape, 2>& origins, PlanReport::Step& step) {
    int last_peer = rank;
    for (const internal::Message& send : round.plan.sends) {
      if (send.peer == rank) continue;
      const int64_t messages = std::exchange(last_peer, send.peer) != send.peer ? 1 : 0;
      const int64_t bytes = schedule.bytes_of(send.cells);
      add(step, share_a_host(rank, send.peer), {messages, bytes});
      messages_sent_[rank] += messages;
      if (step.listed.size() == PlanReport::kMaxListed) continue;
      Box box = send.cells.box;
      const Shape& origin = origins[schedule.array_of(send.cells)];
      for (int dim = 0; dim < origin.size(); ++dim) box.offset[dim] += origin[dim];
      step.listed.push_back({rank, send.peer, box, bytes});
    }
  }

  int64_t staging_for(int rank, const Round& round, const Schedule& schedule) const {
    // A library's buffers are packed copies at worst.
    if (round.native) {
      const bool has_blocks = round.native->pattern == internal::Pattern::kAllGather ||
                              round.native->pattern == internal::Pattern::kReduceScatter;
      return round.native->block_bytes * (1 + (has_blocks ? round.native->participants.size() : 1));
    }
    int64_t streams = 0;
    int64_t long_streams = 0;
    int64_t all_bytes = 0;
    for (const std::vector<internal::Message>* list : {&round.plan.sends, &round.plan.receives}) {
      for (auto next = list->begin(); next != list->end();) {
        const int peer = next->peer;
        int64_t bytes = 0;
        for (; next != list->end() && next->peer == peer; ++next)
          bytes += internal::round_up(schedule.bytes_of(next->cells), 256);
        if (peer != rank) all_bytes = checked_sum(all_bytes, bytes);
        if (share_a_host(rank, peer)) continue;
        ++streams;
        if (bytes > sizes_.inline_bytes) ++long_streams;
      }
    }
    // A GPU packs whole messages.
    if (report_.backend == Backend::kNccl) return all_bytes;
    return sizes_.staging_bound(streams, long_streams, round.plan.most_peers);
  }

  PlanReport& report_;
  int ranks_;
  DType dtype_;
  internal::Network network_;
  internal::MessageSizes sizes_;
  int stage_ = 0;
  int64_t boxes_ = 0;
  std::map<std::tuple<int, size_t, std::string_view>, PlanReport::Step> steps_;
  std::vector<int64_t> messages_sent_;
  std::vector<int64_t> temporary_bytes_;
};

}  // namespace

PlanReport::PlanReport(Layout from, Layout to, DType element_type, int its_ranks_per_host,
                       Backend its_backend)
    : source(std::move(from)),
      target(std::move(to)),
      dtype(element_type),
      ranks_per_host(its_ranks_per_host),
      backend(its_backend) {
  PlanCounter(*this).count();
}

}  // namespace shardtensor::tools
