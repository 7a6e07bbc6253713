#pragma once

#include "shardtensor/kernels/portable/point_search.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Prepares a search among the rows of `points`, which are finite, and whose indices begin at
/// `first_index`. The CPU builds a k-d tree, and a GPU compares each query with every point.
/// Distances are computed in float64.
PointSearch search_among(const Tensor& points, int64_t first_index);

/// Views the neighbours as rows of two int64s, so that they can be copied as a tensor.
Tensor words_of(std::vector<Neighbor>& neighbors);

}  // namespace shardtensor::internal
