#pragma once

// A particle is a *row*: one index of the first dimension of each of several fields, which may
// differ in dtype and in their other dimensions. Each call returns new fields, in their order, with
// that dimension sharded by every axis of the mesh. The rows of all fields travel in one round.
//
// The new cuts depend on values, so these are collective over the whole world, or a sub-mesh's
// members, like the `from_local` that infers a shape. On a GPU they wait for the stream.

#include <vector>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Moves row i to the world rank `destination[i]`, an integer that names a member of the mesh. The
/// rows of a rank keep their global order.
std::vector<ShardTensor> migrate(const std::vector<ShardTensor>& fields,
                                 const ShardTensor& destination);

/// Moves the cuts, so that the ranks' counts differ by at most one. The rows keep their order.
std::vector<ShardTensor> rebalance(const std::vector<ShardTensor>& fields);

/// Moves the cuts so that the ranks' sums of `weight`, which is finite and not negative, each
/// differ from the mean by at most the largest weight.
std::vector<ShardTensor> rebalance(const std::vector<ShardTensor>& fields,
                                   const ShardTensor& weight);

}  // namespace shardtensor
