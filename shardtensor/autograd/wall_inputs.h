#pragma once

#include <vector>

#include "shardtensor/autograd/checkpoint.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Makes the ghost cells that `local_map` passes on depend on the values of the fields' walls.
///
/// For each tensor of values that is being differentiated, this appends its padded copies to
/// `inputs`. It returns a function that takes the parts of all those inputs, and calls `fn` on the
/// parts of the original ones. The result refers to `fn`, and is empty if nothing was appended.
TensorFunction add_wall_inputs(const TensorFunction& fn, std::vector<ShardTensor>& inputs);

}  // namespace shardtensor::internal
