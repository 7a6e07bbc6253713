#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <vector>

#include "shardtensor/kernels/search.h"
#include "shardtensor/ops/indexing/peers.h"

namespace shardtensor::internal {

/// Finds neighbours among points that several ranks hold. Runs inside an `OperatorCall`.
class CloudSearch {
 public:
  /// Each query gets at `most` so many, within `radius`. Only the rows of both are sharded.
  /// Collective over `group`, which has the members, and throws on all of it unless the coordinates
  /// are finite.
  CloudSearch(const ShardTensor& points, const ShardTensor& queries, int64_t most, double radius,
              ProcessGroup* group);

  /// Calls `fn` on what some of this rank's queries have found, from the `first` on, in their
  /// order. Collective over the members.
  void run(absl::FunctionRef<void(int64_t first, const NeighborLists&)> fn) const;

 private:
  /// By piece of the points, the queries to ask it.
  using Questions = std::vector<std::vector<int64_t>>;

  double squared_gap(const double* query, int64_t piece) const;
  NeighborLists search_all(const std::vector<double>& queries) const;
  NeighborLists ask(const Questions& questions, const std::vector<double>& queries,
                    const NeighborLists& known) const;

  ShardTensor points_;
  ShardTensor queries_;
  int64_t dims_;
  int64_t most_;
  double squared_radius_;
  /// By piece, its least and then its greatest coordinates.
  std::vector<double> bounds_;
  PointSearch own_search_;
  std::optional<Peers> holders_;  // Unless this rank has all the points.
};

}  // namespace shardtensor::internal
