#pragma once

// Several tensors of one dtype and device as one row, so that they travel together.

#include <span>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// The elements of one or more `parts`, in order. It is a view if there is one, and that is
/// compact.
Tensor packed(std::span<const Tensor> parts);

/// Fills the `parts` from such a row.
void unpack(const Tensor& flat, std::span<const Tensor> parts);

}  // namespace shardtensor::internal
