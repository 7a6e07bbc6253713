#pragma once

// `points` and `queries` are [count, coordinates], within 1e150 of 0, and cut in any way. Each
// query goes only to the ranks whose points' bounding box could hold a neighbour. If those boxes
// overlap much, a copy of the points is first sorted into one region for each rank. Indices are
// global and int64. Distances are Euclidean, are compared in float64, and have gradients.
// Neighbours are sorted from the nearest to the furthest, and of two that are equally near, the
// lower index is first.
//
// Both calls are collective, and on a GPU wait for the stream.

#include <optional>
#include <vector>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Both tensors are [queries, k].
struct Neighbors {
  ShardTensor indices;
  ShardTensor distances;
};

struct KnnOptions {
  /// In place of points that are further than this, the index is -1 and the distance infinite.
  std::optional<double> radius = {};
  /// These are the sides of a periodic box: one for each coordinate, or one for all. A coordinate
  /// with the side 0 is not periodic. Points may lie outside the box, and each counts once, at its
  /// nearest image.
  std::vector<double> box = {};
};

/// Returns the `k` points that are nearest to each query. Throws if there are fewer points.
Neighbors knn(const Operand& points, const Operand& queries, int64_t k,
              const KnnOptions& options = {});

/// These have one entry for each pair of a query and a point. The pairs are in the order of the
/// queries, and on the queries' ranks.
struct NeighborPairs {
  ShardTensor query_indices;
  ShardTensor point_indices;
  ShardTensor distances;
};

struct RadiusSearchOptions {
  /// Each query keeps at most this many of its nearest points.
  std::optional<int64_t> max_points = {};
  /// These are the sides of a periodic box, as in `KnnOptions`.
  std::vector<double> box = {};
};

/// Returns the points that are at most `radius` from each query. The size depends on values, so
/// this is collective over the whole world, or a sub-mesh's members, like the `from_local` that
/// infers a shape.
NeighborPairs radius_search(const Operand& points, const Operand& queries, double radius,
                            const RadiusSearchOptions& options = {});

}  // namespace shardtensor
