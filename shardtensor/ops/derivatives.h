#pragma once

// This file declares helpers that the forward derivatives of several primitives share.

#include <absl/functional/function_ref.h>

#include "shardtensor/core/primitive.h"

namespace shardtensor::internal {

/// Returns the tangent of a primitive's only output: the sum of `term(input)` over the inputs that
/// have a tangent. An undefined term is 0.
Tensors sum_over_tangents(const ForwardContext& context,
                          absl::FunctionRef<ShardTensor(int input)> term);

/// Returns the tangent of a primitive that is linear in each input alone, as a product is.
Tensors multilinear_jvp(const ForwardContext& context);

}  // namespace shardtensor::internal
