#pragma once

// These functions pack tensors of one dtype and device into one row, so that they travel together.

#include <span>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Returns the elements of one or more `parts`, in order. The result is a view if there is a single
/// part and that is compact.
Tensor packed(std::span<const Tensor> parts);

/// Fills the `parts` from a row that is laid out as `packed` makes it.
void unpack(const Tensor& flat, std::span<const Tensor> parts);

}  // namespace shardtensor::internal
