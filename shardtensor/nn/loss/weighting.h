#pragma once

// These functions check and apply the masks and weights of losses. The checks throw on all ranks.

#include <optional>

#include "shardtensor/ops/arguments.h"

namespace shardtensor::internal {

/// Returns the operand on the mesh of `x`, or an undefined tensor if there is no operand.
ShardTensor on_mesh_of(const char* name, const ShardTensor& x,
                       const std::optional<Operand>& operand);

/// Throws unless the mask is undefined, or is real and broadcasts to `shape`.
void check_mask(const ShardTensor& mask, const Shape& shape);
/// Throws if a weight is negative or NaN.
void check_weights(const char* what, const ShardTensor& weights);
/// Throws unless all values are from 0 to 1.
void check_probabilities(const char* what, const ShardTensor& values);

/// Returns what a weighted mean divides by. It stays in float64, which a half or a float32 would
/// round.
ShardTensor total_weight(const ShardTensor& weights, int64_t repeats = 1);

/// Returns the product, but 0 for a weight of 0 even if the loss is infinite.
ShardTensor weighed_loss(const Operand& loss, const Operand& weight);

}  // namespace shardtensor::internal
