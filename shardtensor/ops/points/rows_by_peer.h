#pragma once

#include <vector>

#include "shardtensor/planner/routes/row_plan.h"

namespace shardtensor::internal {

/// Lists the rows that go to each of so many `peers`, in ascending order. Row i goes to the peer
/// `destinations[i]`.
inline RowLists rows_by_peer(const std::vector<int64_t>& destinations, int64_t peers) {
  std::vector<int64_t> counts(peers);
  for (const int64_t peer : destinations) ++counts[peer];
  RowLists lists = {std::vector<int64_t>(destinations.size()), starts_of(counts)};
  Starts next = lists.starts;
  for (int64_t row = 0; row < std::ssize(destinations); ++row)
    lists.rows[next[destinations[row]]++] = row;
  return lists;
}

}  // namespace shardtensor::internal
