#pragma once

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Returns minus the log-softmax of `logits` along dimension 1, at each of the `labels`. Those are
/// int64, less than the number of classes, and have the extent 1 along that dimension. A negative
/// label gives 0 and no gradient, whatever its logits are. The result has at least 32 bits.
///
/// It runs inside an `OperatorCall`, and makes nothing as large as the logits but their gradient.
ShardTensor label_loss(const ShardTensor& logits, const ShardTensor& labels);

}  // namespace shardtensor::internal
