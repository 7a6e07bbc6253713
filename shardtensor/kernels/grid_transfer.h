#pragma once

#include <array>
#include <vector>

#include "shardtensor/kernels/portable/grid_transfer.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A rank's window of a grid is its shard, and then the layers along each dimension that has them.
/// All have the dimensions of space, and then those of the components. The layers are compact. They
/// have the extent 2 across themselves, and are as long as the window along the other dimensions.
using GridWindow = std::array<Tensor, 1 + GridTransfer::kMostDims>;

/// Sets `values` from the window, or adds them to it, as the pass says. It works out the strides,
/// and so needs only the pass, the dimensions and the lines of `transfer`. The tensors that it
/// writes to are compact.
///
/// It returns the indices of the points whose cells are not in the window, in ascending order.
/// Those add nothing, or get the value 0.
std::vector<int64_t> transfer_at_points(GridTransfer transfer, const GridWindow& window,
                                        const Tensor& positions, const Tensor& values);

}  // namespace shardtensor::internal
