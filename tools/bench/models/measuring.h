#pragma once

#include <functional>

#include "shardtensor/shardtensor.h"
#include "tools/bench/runner/case.h"

namespace shardtensor::tools {

/// Returns values from -2 to 2 that look random, and that peers.py can make too.
ShardTensor scrambled(const DeviceMesh& mesh, const Shape& shape, uint64_t seed,
                      DType dtype = DType::kFloat32, Placement placement = Replicate());
/// Returns integers from 0 up to `bound` in the same way.
ShardTensor scrambled_indices(const DeviceMesh& mesh, const Shape& shape, int64_t bound);

/// Times `run`, counts what one call sends, and adds a checksum of its result.
Times measure(const DeviceMesh& mesh, int rounds, const std::function<ShardTensor()>& run);

}  // namespace shardtensor::tools
