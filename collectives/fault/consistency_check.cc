#include "shardtensor/collectives/fault/consistency_check.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/metadata.h"

namespace shardtensor::internal {
namespace {

struct Account {
  uint64_t balance = 0;  // Those of all ranks add up to 0 if every stream has both its ends.
  uint64_t failures = 0;
};

Account account_of(const Channel& channel) {
  const LinkState& link_state = channel.link_state();
  const auto weight = [](int from, int to) { return Hash().add(from).add(to).value(); };
  Account account = {.failures = channel.has_failed() ? 1U : 0U};
  for (int peer = 0; peer < channel.size(); ++peer) {
    account.balance += link_state.to[peer].streams * weight(link_state.rank, peer) -
                       link_state.from[peer].streams * weight(peer, link_state.rank);
  }
  return account;
}

Error explain_imbalance(ProcessGroup& control, const char* operation, const Channel& channel) {
  const std::vector<Header> latest =
      gather_values(control, operation, channel.recent_calls().latest());
  std::optional<std::string> own;
  for (int peer = 0; peer < control.size() && !own; ++peer) {
    own = channel.recent_calls().contradiction(latest[peer], peer);
  }
  const std::vector<std::string> found = gather_texts(control, operation, own.value_or(""));
  const auto first = std::ranges::find_if_not(found, &std::string::empty);
  return {ErrorCode::kMismatch,
          absl::StrFormat("%s: before this call, %s", operation,
                          first != found.end()
                              ? *first
                              : "a rank sent data that no rank expected; make the same calls, "
                                "with the same arguments, on every rank")};
}

}  // namespace

ConsistencyCheck check_consistency(ProcessGroup& control, const char* operation,
                                   const std::vector<Channel*>& channels) {
  std::string own;
  for (const Channel* channel : channels) {
    const Account account = account_of(*channel);
    own.append(reinterpret_cast<const char*>(&account), sizeof account);
  }
  const std::string all = gather_records(control, operation, own);

  ConsistencyCheck result;
  for (size_t index = 0; index < channels.size(); ++index) {
    Account total;
    for (size_t at = index * sizeof(Account); at < all.size(); at += own.size()) {
      Account account;
      std::memcpy(static_cast<void*>(&account), &all[at], sizeof account);
      total.balance += account.balance;
      total.failures += account.failures;
    }
    if (total.failures == 0 && total.balance == 0) continue;
    result.failed.push_back(channels[index]);
    if (total.failures != 0) continue;
    result.error = explain_imbalance(control, operation, *channels[index]);
    channels[index]->abort(*result.error);
  }
  return result;
}

}  // namespace shardtensor::internal
