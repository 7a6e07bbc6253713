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

  // Each array gets one dimension of components. That may take a copy, which has to stay alive.
  std::vector<Tensor> arrays;
  const auto enter = [&](int array, Tensor tensor, int dims, GridTransfer::Strides& strides) {
    if (tensor.numel() == 0) return;
    if (tensor.ndim() > dims + 1) {
      const std::vector<int64_t> space(tensor.shape().begin(), tensor.shape().begin() + dims);
      tensor = reshaped(tensor, with_dim(space, dims, transfer.components));
    }
    std::copy_n(tensor.strides().begin(), dims, strides.space);
    strides.component = tensor.ndim() > dims ? tensor.strides()[dims] : 0;
    args.data[array] = address_of(arrays.emplace_back(std::move(tensor)));
  };
  enter(GridTransfer::kValues, values, 1, args.operation.value_strides);
  for (int part = 0; part <= transfer.dims; ++part)
    enter(GridTransfer::kShard + part, window[part], transfer.dims,
          args.operation.node_strides[part]);
  return kernels_for(args.device).transfer_at_points(args);
}

}  // namespace shardtensor::internal
