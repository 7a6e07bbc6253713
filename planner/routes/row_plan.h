#pragma once

// This route is for messages that depend on values, such as indices or the places of particles.

#include <cstdint>
#include <span>
#include <vector>

#include "shardtensor/collectives/comm_plan.h"

namespace shardtensor::internal {

/// Lists where the rows for or from each peer begin, and lastly where they end.
using Starts = std::vector<int64_t>;

Starts starts_of(const std::vector<int64_t>& counts);

/// Plans an exchange of rows along `dim` with the `peers`, of which this rank is one. Array 2i
/// holds outgoing rows in the order of their peers, and array 2i + 1 gets the incoming ones.
/// `shapes` has the shape of each outgoing array.
CommPlan plan_rows(const std::vector<int>& peers, const Starts& sent, const Starts& received,
                   std::span<const Shape> shapes, int dim);

/// A row of the shard that one of some peers holds.
struct RowAddress {
  int64_t holder;  ///< The peer's position in its list.
  int64_t row;
};

/// A list of row indices for each peer.
struct RowLists {
  std::vector<int64_t> rows;
  Starts starts;
};

/// Lists the distinct `wanted` rows of each of so many `holders`, in ascending order. Sets
/// `places[i]` to where the i-th wanted row is in those lists.
RowLists list_distinct_rows(const std::vector<RowAddress>& wanted, int64_t holders,
                            std::vector<int64_t>& places);

}  // namespace shardtensor::internal
