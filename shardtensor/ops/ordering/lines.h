#pragma once

// A *line* is all that a tensor has along one dimension, at one index of each of the others. These
// functions run inside an `OperatorCall`.

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Throws if the dtype is complex.
void require_ordered(DType dtype);

/// Returns the spec of `count` elements that are chosen from each line of a tensor under `spec`.
/// The axes that shard `dim` replicate a few such elements, and give more the default cuts.
ShardSpec spec_of_chosen(const ShardSpec& spec, int dim, int64_t count);

/// Returns the lines along `dim` as the rows of a compact matrix. It copies only if it has to.
Tensor lines_along(const Tensor& part, int dim);
/// This is the inverse of `lines_along`, for a compact result of this `shape`.
Tensor from_lines(const Tensor& lines, const Shape& shape, int dim);

}  // namespace shardtensor::internal
