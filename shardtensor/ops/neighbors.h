#pragma once

// `points` and `queries` are [count, coordinates], within 1e150 of 0, and cut in any way. Queries
// stay where they are, and each goes only to the ranks whose points' bounding box could hold a
// neighbour. Indices are global and int64. Distances are Euclidean, are compared in float64, and
// have gradients. Neighbours come from the nearest on, and of two that are equally near, the lower
// index is first.
//
// Both calls are collective, and on a GPU wait for the stream.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Both are [queries, k].
struct Neighbors {
  ShardTensor indices;
  ShardTensor distances;
};

struct KnnOptions {
  /// In place of points that are further than this, the index is -1 and the distance infinite.
  std::optional<double> radius = {};
};

/// The `k` points that are nearest to each query. There are at least that many.
Neighbors knn(const Operand& points, const Operand& queries, int64_t k,
              const KnnOptions& options = {});

/// One entry for each pair of a query and a point, in order of the queries, and on their ranks.
struct NeighborPairs {
  ShardTensor query_indices;
  ShardTensor point_indices;
  ShardTensor distances;
};

struct RadiusSearchOptions {
  /// Keeps only so many of a query's nearest.
  std::optional<int64_t> max_points = {};
};

/// The points that are at most `radius` from each query. The size depends on values, so this is
/// collective over the whole world, or a sub-mesh's members, like the `from_local` that infers a
/// shape.
NeighborPairs radius_search(const Operand& points, const Operand& queries, double radius,
                            const RadiusSearchOptions& options = {});

}  // namespace shardtensor
