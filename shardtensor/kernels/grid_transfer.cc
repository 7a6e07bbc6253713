#include "shardtensor/kernels/grid_transfer.h"

#include "shardtensor/kernels/device_kernels.h"

namespace shardtensor::internal {

std::vector<int64_t> transfer_at_points(GridTransfer transfer, const GridWindow& window,
                                        const Tensor& positions, const Tensor& values) {
  if (positions.numel() == 0) return {};
  const Tensor compact_positions = contiguous(positions);
  transfer.position_dtype = positions.dtype();
  transfer.components = without_dim(values.shape(), 0).numel();
  CompactArgs<GridTransfer> args = {
      values.device(), values.dtype(), positions.shape()[0], {}, transfer};
  args.data[GridTransfer::kPositions] = address_of(compact_positions);

  // Each block gets one dimension of components. That may take a copy, which has to stay alive.
  std::vector<Tensor> held;
  const auto block_of = [&](Tensor tensor, int dims) {
    GridTransfer::Block block = {};
    if (tensor.numel() == 0) return block;
    if (tensor.ndim() > dims + 1) {
      const std::vector<int64_t> space(tensor.shape().begin(), tensor.shape().begin() + dims);
      tensor = reshaped(tensor, with_dim(space, dims, transfer.components));
    }
    std::copy_n(tensor.strides().begin(), dims, block.strides);
    block.component_stride = tensor.ndim() > dims ? tensor.strides()[dims] : 0;
    block.origin = address_of(held.emplace_back(std::move(tensor)));
    return block;
  };
  args.operation.values = block_of(values, 1);
  args.operation.nodes[0] = block_of(window[0], transfer.dims);
  for (int dim = 0; dim < transfer.dims; ++dim) {
    const Tensor& layers = window[1 + dim];
    if (!layers.defined() || window[0].numel() == 0) continue;
    for (const bool is_after : {false, true}) {
      Box within = whole(window[0].shape());
      for (int other = 0; other < transfer.dims; ++other)
        within.offset[other] = transfer.lines[other].margin;
      within.offset[dim] = is_after ? 1 : 0;
      within.shape[dim] = 1;
      GridTransfer::Block& block = args.operation.nodes[GridTransfer::layer_block(dim, is_after)];
      block = block_of(layers.slice(within), transfer.dims);
      block.strides[dim] = 0;
    }
  }
  return kernels_for(args.device).transfer_at_points(args);
}

}  // namespace shardtensor::internal
