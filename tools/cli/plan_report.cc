#include "tools/cli/plan_report.h"

#include <absl/strings/str_join.h>

#include <utility>

#include "shardtensor/base/fail.h"
#include "shardtensor/planner/plan.h"

namespace shardtensor::tools {
namespace {

constexpr int64_t kMostMessages = 20000000;

std::string describe_fetch(const internal::Plan& plan, bool is_shared) {
  const std::optional<ReduceOp> reduction = plan.reduction();
  if (!reduction) return "each rank fetches what it needs and does not hold";
  const std::vector<int> axes = plan.reduced_axes();
  return absl::StrFormat("each rank fetches the terms of %s along mesh %s %s and takes their %s",
                         is_shared ? "a share of its box" : "its box",
                         axes.size() == 1 ? "axis" : "axes", absl::StrJoin(axes, ", "),
                         to_string(*reduction));
}

}  // namespace

PlanReport::PlanReport(internal::Layout from, internal::Layout to, DType element_type)
    : source(std::move(from)), target(std::move(to)), dtype(element_type) {
  const auto add_sends = [&](int rank, const internal::Round& round, Step& step) {
    for (const internal::Message& send : round.sends) {
      if (send.peer == rank) continue;
      const int64_t bytes = send.box.shape.numel() * item_size(dtype);
      if (__builtin_add_overflow(bytes_moved, bytes, &bytes_moved)) {
        internal::fail_argument("plan: the bytes moved overflow 64 bits; use a smaller shape");
      }
      if (step.listed.size() < kMostListed)
        step.listed.push_back({rank, send.peer, send.box, bytes});
      step.bytes += bytes;
      ++step.messages;
      ++messages;
    }
  };

  const internal::Plan plan(internal::PlanKey(source, target));
  for (int rank = 0; rank < source.topology().size(); ++rank) {
    const internal::BoundPlan bound = plan.bind(source, target, rank);
    if (steps.empty()) {
      steps.push_back({describe_fetch(plan, bound.has_spread)});
      if (bound.has_spread) steps.push_back({"replicas exchange their shares"});
    }
    const int64_t estimate = std::ssize(bound.fetch.sends) * source.topology().size();
    if (rank == 0 ? estimate > kMostMessages : messages > kMostMessages) {
      internal::fail_argument(
          "plan: this move has more than %d messages, too many to go through; use a smaller --mesh",
          kMostMessages);
    }
    add_sends(rank, bound.fetch, steps.front());
    add_sends(rank, bound.spread, steps.back());
  }
}

}  // namespace shardtensor::tools
