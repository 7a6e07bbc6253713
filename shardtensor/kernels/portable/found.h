#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shardtensor/kernels/portable/jobs.h"

namespace shardtensor::internal {

/// For each query, its neighbours from the nearest on.
struct Found {
  std::span<const Neighbor> of(int64_t query) const {
    return {neighbors.data() + starts[query], neighbors.data() + starts[query + 1]};
  }

  std::vector<int64_t> starts = {0};
  std::vector<Neighbor> neighbors;
};

/// Finds at `most` so many of some points for each query. A query is its coordinates, followed by
/// the greatest squared distance that it accepts.
using PointSearch = std::function<Found(std::span<const double> queries, int64_t most)>;

}  // namespace shardtensor::internal
