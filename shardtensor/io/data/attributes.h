#pragma once

#include "shardtensor/io/formats/json.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Converts a number, or nested lists of numbers, to a tensor of bool, int64 or float32.
Tensor attribute_tensor(const Json& value);

}  // namespace shardtensor::internal
