#pragma once

#include <span>
#include <vector>

#include "shardtensor/core/wall_plan.h"

namespace shardtensor::internal {

/// Holds a face's values under each of its paddings.
using PaddedFace = std::vector<ShardTensor>;

/// Runs the steps on `padded`, in place and with operators, so that they have derivatives and fuse.
/// There is one entry of `values` for each of the `faces`, and an empty one counts as 0.
void run_wall_steps(const ShardTensor& padded, std::span<const WallStep> steps,
                    std::span<const WallFace> faces, std::span<const PaddedFace> values);

}  // namespace shardtensor::internal
