#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

/// This struct lists each query's neighbours, from the nearest to the farthest.
struct NeighborLists {
  std::span<const Neighbor> of(int64_t query) const {
    return {neighbors.data() + starts[query], neighbors.data() + starts[query + 1]};
  }

  std::vector<int64_t> starts = {0};
  std::vector<Neighbor> neighbors;
};

/// A point search finds up to `most` points for each query. A query is its coordinates, followed by
/// the greatest squared distance that it accepts.
using PointSearch = std::function<NeighborLists(std::span<const double> queries, int64_t most)>;

}  // namespace shardtensor::internal
