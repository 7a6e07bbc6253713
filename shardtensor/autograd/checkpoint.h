#pragma once

#include <functional>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

/// This is the type of a function of several tensors.
using TensorFunction = std::function<ShardTensor(const std::vector<ShardTensor>&)>;

/// Returns `fn(inputs)`, keeping the inputs instead of what the gradient needs from inside `fn`.
/// When `backward` reaches the result, it calls a copy of `fn` again, with the same random numbers.
///
/// `fn` has to do the same both times, so what it captures has to live and stay unchanged until
/// then. Captured tensors get their gradients too.
ShardTensor checkpoint(const TensorFunction& fn, const std::vector<ShardTensor>& inputs);

}  // namespace shardtensor
