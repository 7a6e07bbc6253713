#include "shardtensor/planner/routes/row_plan.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

namespace shardtensor::internal {

Starts starts_of(const std::vector<int64_t>& counts) {
  Starts starts = {0};
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(starts));
  return starts;
}

CommPlan plan_rows(const std::vector<int>& peers, const Starts& sent, const Starts& received,
                   std::span<const Shape> shapes, int dim) {
  CommPlan plan = {.most_peers = static_cast<int>(peers.size()), .is_one_to_one = true};
  for (size_t peer = 0; peer < peers.size(); ++peer) {
    for (int pair = 0; pair < std::ssize(shapes); ++pair) {
      const auto add = [&](std::vector<Message>& messages, int array, const Starts& starts) {
        Box rows = whole(shapes[pair]);
        rows.offset[dim] = starts[peer];
        rows.shape[dim] = starts[peer + 1] - starts[peer];
        if (!rows.empty()) messages.push_back({peers[peer], {array, rows}});
      };
      add(plan.sends, 2 * pair, sent);
      add(plan.receives, 2 * pair + 1, received);
    }
  }
  return plan;
}

RowLists list_distinct_rows(const std::vector<RowAddress>& wanted, int64_t holders,
                            std::vector<int64_t>& places) {
  std::vector<std::pair<std::pair<int64_t, int64_t>, int64_t>> sorted;
  sorted.reserve(wanted.size());
  for (const RowAddress& address : wanted)
    sorted.push_back({{address.holder, address.row}, std::ssize(sorted)});
  std::ranges::sort(sorted);
  RowLists lists;
  std::vector<int64_t> counts(holders);
  places.resize(wanted.size());
  for (size_t at = 0; at < sorted.size(); ++at) {
    const auto& [address, index] = sorted[at];
    if (at == 0 || address != sorted[at - 1].first) {
      lists.rows.push_back(address.second);
      ++counts[address.first];
    }
    places[index] = std::ssize(lists.rows) - 1;
  }
  lists.starts = starts_of(counts);
  return lists;
}

}  // namespace shardtensor::internal
