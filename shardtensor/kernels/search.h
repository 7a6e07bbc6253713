#pragma once

#include "shardtensor/kernels/portable/found.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A search among the finite rows of `points`, whose indices begin at `first_index`. The CPU builds
/// a k-d tree, and a GPU compares each query with every point. Distances are taken in float64.
PointSearch search_among(const Tensor& points, int64_t first_index);

/// Borrows them as rows of two int64s, for copying.
Tensor words_of(std::vector<Neighbor>& neighbors);

}  // namespace shardtensor::internal
