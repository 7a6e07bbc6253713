#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <vector>

#include "shardtensor/core/lineage.h"
#include "shardtensor/kernels/search.h"
#include "shardtensor/ops/indexing/peers.h"
#include "shardtensor/ops/points/shard_boxes.h"

namespace shardtensor::internal {

/// This limit keeps a squared distance finite.
inline constexpr double kLargestCoordinate = 1e150;

/// Each query gets up to `most` neighbours within `radius`.
struct SearchLimits {
  uint64_t hash() const { return hash_of("SearchLimits", most, radius, periods); }

  int64_t most;
  double radius;
  /// These are as for `search_among`.
  std::vector<double> periods;
};

/// Finds neighbours among points that several ranks hold. It runs inside an `OperatorCall`.
class CloudSearch {
 public:
  /// Only the rows of both tensors are sharded. Collective over `group`, which includes the mesh's
  /// members. Throws on all of its ranks unless the coordinates are finite.
  CloudSearch(const ShardTensor& points, const ShardTensor& queries, const SearchLimits& limits,
              ProcessGroup* group);

  /// Calls `fn` with the neighbours of each batch of this rank's queries, in order. `first` is the
  /// local index of the batch's first query. Collective over the mesh's members.
  void run(absl::FunctionRef<void(int64_t first, const NeighborLists&)> fn) const;

 private:
  /// For each shard of the points, this lists the queries to send to it.
  using Questions = std::vector<std::vector<int64_t>>;

  Tensor rows_in_box(const Tensor& rows) const;
  std::vector<double> gather_by_shard(const std::vector<double>& own) const;
  void share_boxes(const Tensor& own);
  std::vector<double> sample_of(const Tensor& own) const;
  bool is_worth_sorting(const std::vector<double>& sample) const;
  Tensor sorted_into_regions(const Tensor& own, const std::vector<double>& sample);
  NeighborLists search_own(const std::vector<double>& queries) const;
  NeighborLists search_all(const std::vector<double>& queries) const;
  NeighborLists ask(const Questions& questions, const std::vector<double>& queries,
                    const NeighborLists& known) const;

  ShardTensor points_;
  ShardTensor queries_;
  int64_t dims_;
  int64_t most_;
  double squared_radius_;
  std::vector<double> periods_;
  ShardBoxes boxes_;
  /// These are the global indices of the points that this rank searches. They ascend, so ties among
  /// those points go to the lower global index.
  std::vector<int64_t> indices_;
  PointSearch own_search_;
  std::optional<Peers> holders_;  // This is unset if this rank has all the points.
};

}  // namespace shardtensor::internal
