#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <vector>

#include "shardtensor/kernels/search.h"
#include "shardtensor/ops/indexing/peers.h"

namespace shardtensor::internal {

/// Finds neighbours among points that several ranks hold. It runs inside an `OperatorCall`.
class CloudSearch {
 public:
  /// Each query gets up to `most` neighbours within `radius`. Only the rows of both tensors are
  /// sharded. Collective over `group`, which includes the mesh's members. Throws on all of its
  /// ranks unless the coordinates are finite.
  CloudSearch(const ShardTensor& points, const ShardTensor& queries, int64_t most, double radius,
              ProcessGroup* group);

  /// Calls `fn` with the neighbours of each batch of this rank's queries, in order. `first` is the
  /// local index of the batch's first query. Collective over the mesh's members.
  void run(absl::FunctionRef<void(int64_t first, const NeighborLists&)> fn) const;

 private:
  /// For each shard of the points, this lists the queries to send to it.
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
  /// For each shard, this has its least and then its greatest coordinates.
  std::vector<double> bounds_;
  PointSearch own_search_;
  std::optional<Peers> holders_;  // This is unset if this rank has all the points.
};

}  // namespace shardtensor::internal
