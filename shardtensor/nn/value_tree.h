#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/nn/value.h"

namespace shardtensor::internal {

/// This function gets a `Tensor` or a `ShardTensor`, which is unsplit if any value around it is.
using TensorMapper = absl::FunctionRef<nn::Value(const nn::Value&)>;

/// Returns the value with each tensor replaced by `fn` of it, in order.
nn::Value map_tensors(const nn::Value& value, TensorMapper fn);
nn::Arguments map_tensors(const nn::Arguments& arguments, TensorMapper fn);

/// Returns the `Tensor`s in a value, in order.
std::vector<Tensor> plain_tensors_in(const nn::Value& value);

/// These convert a value to bytes and back. The bytes keep only the places of tensors, which
/// `next_tensor` fills in order.
std::string encode(const nn::Value& value);
nn::Value decode(std::string_view bytes, absl::FunctionRef<nn::Value()> next_tensor);

}  // namespace shardtensor::internal
