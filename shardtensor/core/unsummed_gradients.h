#pragma once

// These functions accumulate the terms of gradients that have not been summed over the ranks.

#include "shardtensor/core/graph.h"

namespace shardtensor::internal {

/// Returns a copy of `term` to accumulate in, which has at least single precision. Each rank copies
/// its own part.
ShardTensor accumulator_from(const ShardTensor& term);

/// Adds each rank's part of `term` to its part of `total`, which has the same spec.
void add_own_part(const ShardTensor& total, const ShardTensor& term);

/// Adds a `Partial` term to those that the slot holds unsummed. Nothing is sent.
void add_unsummed(GradientSlot& slot, const ShardTensor& term);

/// Sums the slot's unsummed terms over the ranks, and adds them to its gradient. Collective if
/// there are any.
void synchronize_gradient(GradientSlot& slot);

}  // namespace shardtensor::internal
