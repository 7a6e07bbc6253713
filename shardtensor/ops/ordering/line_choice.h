#pragma once

// These are the derivatives of a sort. They run inside an `OperatorCall`.

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

// `indices` chooses distinct elements from each line along `dim` of a tensor under `source`, which
// is not `Partial`. Both functions are collective and differentiable.

/// Returns the chosen elements of `x`.
ShardTensor take_chosen(const ShardSpec& source, int dim, const ShardTensor& indices,
                        const ShardTensor& x);
/// This is the adjoint, which puts the `chosen` elements at their places in zeros.
ShardTensor put_chosen(const ShardSpec& source, int dim, const ShardTensor& indices,
                       const ShardTensor& chosen);

}  // namespace shardtensor::internal
