#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/nn/value.h"

namespace shardtensor::internal {

/// Gets a tensor of either type, which is unsplit if any value around it is.
using TensorMapper = absl::FunctionRef<nn::Value(const nn::Value&)>;

/// With each tensor replaced, in order.
nn::Value map_tensors(const nn::Value& value, TensorMapper fn);
nn::Arguments map_tensors(const nn::Arguments& arguments, TensorMapper fn);

/// The `Tensor`s in a value, in order.
std::vector<Tensor> plain_tensors_in(const nn::Value& value);

/// A value as bytes, and back. It keeps the places of tensors, which `next_tensor` fills in order.
std::string encode(const nn::Value& value);
nn::Value decode(std::string_view bytes, absl::FunctionRef<nn::Value()> next_tensor);

}  // namespace shardtensor::internal
