#pragma once

// These routes move many of a model's tensors in one collective.

#include <span>
#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// Plans gathering tensors along `axis`, for the rank at `place`. In each, that axis shards a
/// dimension that no other does. Array 2i is the rank's shard of tensor i, and array 2i + 1 is its
/// shard once the axis replicates the tensor.
CommPlan plan_parameter_gather(std::span<const Layout* const> layouts, int axis,
                               const Coordinate& place);

/// How the axes of a mesh relate to a bucket of gradients.
struct BucketAxes {
  friend bool operator==(const BucketAxes&, const BucketAxes&) = default;

  std::vector<int> scattered;  ///< The sums run along these, and the leaves are sharded along them.
  std::vector<int> shared;     ///< The sums run along these, and all the ranks want the result.
  std::vector<int> replicas;   ///< Along these, ranks have the same terms and want the same sums.
};

/// The flat arrays that a bucket's plans run on.
enum BucketArray : uint8_t {
  /// The sums along the scattered axes. This is unused if there are none.
  kScatteredSums,
  /// The terms for each rank along the scattered axes in turn.
  kTerms,
  /// The sums along all the axes. This is unused if there are no shared ones.
  kSharedSums,
};

/// Plans summing a bucket for the rank at `place`, as a reduce-scatter, an all-reduce, or one after
/// the other. `lengths` has the number of sums of each rank along the scattered axes.
std::vector<CommPlan> plan_gradient_sums(const MeshTopology& topology, const BucketAxes& axes,
                                         const Coordinate& place, std::span<const int64_t> lengths);

}  // namespace shardtensor::internal
