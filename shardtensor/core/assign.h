#pragma once

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Sets `target`, which may be a view, to `value`, which broadcasts to it and may overlap it. Both
/// get their derivatives. It runs inside an `OperatorCall`, whose caller has checked the operands.
void overwrite(const ShardTensor& target, const ShardTensor& value);

}  // namespace shardtensor::internal
