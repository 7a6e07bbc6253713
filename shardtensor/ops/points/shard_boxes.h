#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <vector>

namespace shardtensor::internal {

/// Holds the bounding box of each shard of a point cloud, in a tree that finds those near a query.
class ShardBoxes {
 public:
  /// Returns the least and then the greatest coordinates of `count` points. No points give an
  /// inverted box.
  static std::vector<double> box_of(const double* points, int64_t count, int64_t dims);

  ShardBoxes() = default;
  /// `boxes` has the box of each shard in turn. `periods` are as for `search_among`.
  ShardBoxes(const std::vector<double>& boxes, int64_t dims, std::vector<double> periods);

  /// Returns the shard whose box is nearest, with a tie going to `preferred`. Returns -1 if no box
  /// is within the squared distance `bound`.
  int64_t nearest(const double* query, double bound, int64_t preferred) const;
  /// Calls `fn` on each shard whose box is within the squared distance `bound`.
  void for_each_within(const double* query, double bound,
                       absl::FunctionRef<void(int64_t shard)> fn) const;

 private:
  double squared_gap(const double* query, int64_t node) const;
  template <typename Fn>
  void visit(const double* query, int64_t node, double gap, const double& bound,
             const Fn& fn) const;

  int64_t dims_ = 0;
  std::vector<double> periods_;
  /// Node i has the children 2i and 2i + 1. The shards are the nodes from `first_leaf_` on.
  int64_t first_leaf_ = 0;
  std::vector<double> nodes_;
};

}  // namespace shardtensor::internal
