#pragma once

// This route is for messages that depend on values, such as indices or the places of particles.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "shardtensor/base/comm_plan.h"

namespace shardtensor::internal {

/// Lists where the rows for or from each peer begin, and lastly where they end.
using Starts = std::vector<int64_t>;

Starts starts_of(const std::vector<int64_t>& counts);

/// Finds which holder has a row, given where the rows of each begin. It is quickest if a row has
/// the same holder as the one before.
class HolderFinder {
 public:
  explicit HolderFinder(const Starts& starts) : starts_(starts) {}

  int64_t operator()(int64_t row) {
    if (row < starts_[holder_] || row >= starts_[holder_ + 1])
      holder_ = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
    return holder_;
  }

 private:
  const Starts& starts_;
  int64_t holder_ = 0;
};

/// Consecutive rows of an array, which go to or come from the world rank `peer`.
struct PeerRows {
  int peer;
  int64_t first;
  int64_t count;
};

/// Returns the rows of those `peers` that have any.
std::vector<PeerRows> ranges_of_peers(const std::vector<int>& peers, const Starts& starts);

/// Plans an exchange of rows along `dim`. Array 2i holds outgoing rows, and array 2i + 1 gets the
/// incoming ones. `shapes` has the shape of each outgoing array, and `most_peers` is as in the
/// plan.
CommPlan plan_rows(std::span<const PeerRows> sent, std::span<const PeerRows> received,
                   std::span<const Shape> shapes, int dim, int most_peers);

/// Returns the distinct `rows` in order of their first appearance, and replaces each row with its
/// position in that list. No row is negative.
std::vector<int64_t> number_distinct_rows(std::span<int64_t> rows);

/// A list of row indices for each peer.
struct RowLists {
  std::vector<int64_t> rows;
  Starts starts;
};

/// Lists the rows that go to each of so many `peers`, in ascending order. Row i goes to the peer
/// `destinations[i]`.
RowLists rows_by_peer(const std::vector<int64_t>& destinations, int64_t peers);

/// Sorts the rows that a rank wants by the peers that hold them. A *place* is a position in the
/// list of wanted rows, and the rows here count from the start of their holder's.
struct RowRequests {
  /// Holder h has the rows from `holders[h]` up to `holders[h + 1]`. This rank is holder `own`.
  RowRequests(std::vector<int64_t> wanted, const Starts& holders, int64_t own);

  /// These are the wanted rows that this rank holds, and their places. The places are left out if
  /// it holds them all.
  std::vector<int64_t> own_rows;
  std::vector<int64_t> own_places;
  /// These are the distinct rows to ask of each other holder.
  RowLists asked;
  /// If the rows of each other holder have consecutive places and do not repeat, this has the first
  /// such place for each holder. Otherwise it is empty.
  std::vector<int64_t> first_places;
  /// Without `first_places`, the row at `other_places[i]` is `asked.rows[positions[i]]`.
  std::vector<int64_t> other_places;
  std::vector<int64_t> positions;
};

}  // namespace shardtensor::internal
