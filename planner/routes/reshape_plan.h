#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// A shape whose dimensions are cut into consecutive groups. Group g is the dimensions from
/// `bounds[g]` up to `bounds[g + 1]`. The *merged* shape has one dimension for each group.
struct GroupedShape {
  int groups() const { return static_cast<int>(bounds.size()) - 1; }
  int group_of(int dim) const {
    return static_cast<int>(std::ranges::upper_bound(bounds, dim) - bounds.begin()) - 1;
  }
  /// Returns the entries of `values` for the dimensions of a group.
  Shape part(const Shape& values, int group) const {
    return std::vector(values.begin() + bounds[group], values.begin() + bounds[group + 1]);
  }
  /// Returns the group's first dimension that is longer than 1.
  int leading_dim(int group) const {
    int dim = bounds[group];
    while (shape[dim] == 1) ++dim;
    return dim;
  }
  int64_t inner(int group) const { return part(shape, group).numel() / shape[leading_dim(group)]; }

  Shape shape;
  std::vector<int> bounds = {0};
};

/// One rank's part in merging the groups of a tensor. The reverse plan splits them.
struct MergePlan {
  /// The box `within` of the rank's merged shard, seen with the unmerged `shape`.
  struct View {
    Box within;
    Shape shape;
  };

  /// Array 0 of the plan is the rank's unmerged shard, and these views follow.
  std::vector<View> views;
  CommPlan plan;
};

/// Plans the move of the rank at `place` between two layouts that the same axes shard.
MergePlan plan_merge(const GroupedShape& grouping, const Layout& unmerged, const Layout& merged,
                     const Coordinate& place);

}  // namespace shardtensor::internal
