#pragma once

// These kernels relate `values` at points to a `table` of cells. The values are [batch, channels,
// points] and compact. The table is [channels, cells], with its cells side by side. Both are
// float32 or float64.
//
// `cells` and `weights` are [batch * points, taps], compact and on the host. A tap whose cell is -1
// is left out. Points of different entries of the batch have no cell in common.

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Sets each value to the weighted sum of its cells.
void weigh_cells(const Tensor& values, const Tensor& table, const Tensor& cells,
                 const Tensor& weights);

/// This is the adjoint, which adds each value to its cells, in an order that is always the same.
void spread_to_cells(const Tensor& table, const Tensor& values, const Tensor& cells,
                     const Tensor& weights);

}  // namespace shardtensor::internal
