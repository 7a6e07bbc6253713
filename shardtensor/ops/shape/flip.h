#pragma once

#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Writes `x` into `target`, reversed along `dims`. It is for use in `Primitive::evaluate`.
void write_flipped(const ShardTensor& target, const ShardTensor& x, const std::vector<int>& dims);

}  // namespace shardtensor::internal
