#include "tools/cli/plan_report.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/p2p/message_sizes.h"
#include "shardtensor/collectives/transports/gloo/gloo_transport.h"
#include "shardtensor/planner/routes/plan.h"

namespace shardtensor::tools {
namespace {

constexpr int64_t kMaxMessages = 50000000;

std::string describe_transfer(const internal::RedistributionRoute& plan, bool is_shared) {
  const std::optional<ReduceOp> reduction = plan.reduction();
  if (!reduction) return "each rank fetches what it needs and does not hold";
  const std::vector<int> axes = plan.reduced_axes();
  return absl::StrFormat("each rank fetches the terms of %s along mesh %s %s and takes their %s",
                         is_shared ? "a share of its box" : "its box",
                         axes.size() == 1 ? "axis" : "axes", absl::StrJoin(axes, ", "),
                         to_string(*reduction));
}

int64_t checked_sum(int64_t a, int64_t b) {
  if (a > INT64_MAX - b)
    internal::fail_argument("plan: the bytes overflow 64 bits; use a smaller shape");
  return a + b;
}

}  // namespace

PlanReport::PlanReport(internal::Layout from, internal::Layout to, DType element_type,
                       int its_ranks_per_host)
    : source(std::move(from)),
      target(std::move(to)),
      dtype(element_type),
      ranks_per_host(its_ranks_per_host) {
  const int ranks = source.topology().size();
  const auto bytes_of = [&](const Box& box) { return box.shape.numel() * item_size(dtype); };
  const auto share_a_host = [&](int a, int b) { return a / ranks_per_host == b / ranks_per_host; };
  const auto add_sends = [&](int rank, const internal::Round& round, Step& step) {
    for (const internal::Message& send : round.sends) {
      if (send.peer == rank) continue;
      const int64_t bytes = bytes_of(send.box);
      checked_sum(total().bytes, bytes);
      if (step.listed.size() < kMaxListed)
        step.listed.push_back({rank, send.peer, send.box, bytes});
      step.bytes += bytes;
      ++step.messages;
      Count& count = share_a_host(rank, send.peer) ? within_hosts : between_hosts;
      count.bytes += bytes;
      ++count.messages;
    }
  };
  // The bound on staging uses Gloo's chunks, which are larger than MPI's.
  const internal::MessageSizes sizes(internal::kGlooTraits, ranks);
  const auto staging_for = [&](int rank, const internal::Round& round) {
    int64_t streams = 0;
    int64_t long_streams = 0;
    for (const std::vector<internal::Message>* list : {&round.sends, &round.receives}) {
      for (const internal::Message& message : *list) {
        if (share_a_host(rank, message.peer)) continue;
        ++streams;
        if (bytes_of(message.box) > sizes.inline_bytes) ++long_streams;
      }
    }
    return sizes.staging_bound(streams, long_streams);
  };

  const internal::RedistributionRoute plan(internal::PlanKey(source, target));
  for (int rank = 0; rank < ranks; ++rank) {
    const internal::BoundPlan bound = plan.bind(source, target, rank);
    if (steps.empty()) {
      steps.push_back({describe_transfer(plan, bound.has_all_gather_round)});
      if (bound.has_all_gather_round) steps.push_back({"replicas exchange their shares"});
    }
    const int64_t estimate = std::ssize(bound.transfer_round.sends) * ranks;
    const int64_t messages_before = total().messages;
    if (rank == 0 ? estimate > kMaxMessages : messages_before > kMaxMessages) {
      internal::fail_argument(
          "plan: this move has more than %d messages, too many to go through; use a smaller --mesh",
          kMaxMessages);
    }
    add_sends(rank, bound.transfer_round, steps.front());
    add_sends(rank, bound.all_gather_round, steps.back());
    most_messages_sent = std::max(most_messages_sent, total().messages - messages_before);
    const internal::Coordinate coordinate = source.topology().coordinate_at(rank);
    const int64_t parts =
        checked_sum(bytes_of(source.box_at(coordinate)), bytes_of(target.box_at(coordinate)));
    tensor_bytes = std::max(tensor_bytes, parts);
    peak_bytes = std::max(peak_bytes,
                          checked_sum(parts, std::max(staging_for(rank, bound.transfer_round),
                                                      staging_for(rank, bound.all_gather_round))));
  }
}

}  // namespace shardtensor::tools
