#pragma once

#include "shardtensor/io/formats/json.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A number or nested lists of them, as bool, int64 or float32.
Tensor attribute_tensor(const Json& value);

}  // namespace shardtensor::internal
