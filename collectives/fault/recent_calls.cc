#include "shardtensor/collectives/fault/recent_calls.h"

#include <absl/strings/str_format.h>

#include <algorithm>

namespace shardtensor::internal {
namespace {

constexpr int64_t kMostLoneErrors = 1 << 20;
constexpr const char* kRemedy = "; make the same calls, with the same arguments, on every rank";

}  // namespace

std::vector<Header> RecentCalls::leading_to(const Header& call) const {
  std::vector<Header> earlier;
  for (uint64_t history = call.history; earlier.size() < calls_.size();) {
    const auto previous = std::ranges::find(calls_, history, &Header::hash);
    if (previous == calls_.end()) break;
    history = earlier.emplace_back(*previous).history;
  }
  return earlier;
}

std::optional<std::string> RecentCalls::contradiction(const Header& call, int peer) const {
  if (!call.has_unique_history) return std::nullopt;
  const auto own = std::ranges::find_if(calls_, [&](const Header& made) {
    return made.has_unique_history && made.history == call.history;
  });
  if (own == calls_.end()) return std::nullopt;
  const std::optional<std::string> difference = describe_difference(*own, rank_, call, peer);
  return difference ? std::optional(*difference + kRemedy) : std::nullopt;
}

std::string RecentCalls::explain(const Header& ours, const Header& theirs, int peer) const {
  if (std::optional<std::string> earlier = contradiction(theirs, peer)) return *earlier;
  // Calls at different positions in the history would have different arguments anyway.
  const bool is_comparable = ours.history == theirs.history || ours.operation != theirs.operation;
  if (const auto difference = describe_difference(ours, rank_, theirs, peer);
      difference && is_comparable) {
    return *difference + kRemedy;
  }
  if (ours.history == theirs.history) {
    return absl::StrFormat("rank %d expects %d bytes and rank %d sends %d%s", rank_, ours.bytes,
                           peer, theirs.bytes, kRemedy);
  }
  // A header adds the number of rejected calls to its history. So if two histories are close, the
  // ranks differ only in that number.
  if (const auto lead = static_cast<int64_t>(theirs.history - ours.history);
      lead > -kMostLoneErrors && lead < kMostLoneErrors) {
    return absl::StrFormat("rank %d fell out of step through an error that rank %d did not meet%s",
                           lead > 0 ? peer : rank_, lead > 0 ? rank_ : peer, kRemedy);
  }
  const std::vector<Header> earlier = leading_to(ours);
  const std::string last = earlier.empty() ? ""
                                           : absl::StrFormat(" (the last on rank %d was %s)", rank_,
                                                             describe_call(earlier.front()));
  return absl::StrFormat(
      "ranks %d and %d disagree on the mesh, or on the calls that they made on it before this "
      "one%s%s, and seed their generators alike",
      rank_, peer, last, kRemedy);
}

}  // namespace shardtensor::internal
