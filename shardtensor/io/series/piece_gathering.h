#pragma once

#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Gives each member of a tensor's mesh the box that it wants. `wanted` has the boxes in row-major
/// order of the mesh, and they may overlap or be empty. `into` is on the CPU, and has the shape of
/// this rank's box and the tensor's dtype; it is unused if that box is empty. The tensor must not
/// be `Partial`. Only what a rank lacks travels. It is collective over the mesh's members.
void gather_piece(const char* operation, const ShardTensor& tensor, const std::vector<Box>& wanted,
                  const Tensor& into);

}  // namespace shardtensor::internal
