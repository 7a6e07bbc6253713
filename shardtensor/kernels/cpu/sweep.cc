#include "shardtensor/kernels/cpu/sweep.h"

#include <algorithm>
#include <cstdlib>

#include "shardtensor/base/gpu/driver.h"
#include "shardtensor/kernels/cpu/streamed_rows.h"

namespace shardtensor::internal {
namespace {

// This struct lists a sweep's loops, innermost first. Each has a length, and a dimension whose
// strides it follows.
struct SweepOrder {
  Shape dims;
  Shape extents;
};

SweepOrder order_loops(std::span<const Tensor* const> operands, const Shape& shape) {
  Shape dims;
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != 1) dims.push_back(dim);
  }
  const auto stride = [](const Tensor* operand, int64_t dim) {
    return operand->strides()[static_cast<int>(dim)];
  };
  std::ranges::sort(dims, {}, [&](int64_t dim) { return std::abs(stride(operands[0], dim)); });

  SweepOrder loops;
  for (const int64_t dim : dims) {
    const int inner = loops.dims.size() - 1;
    const auto continues_inner = [&](const Tensor* operand) {
      return stride(operand, dim) == stride(operand, loops.dims[inner]) * loops.extents[inner];
    };
    if (inner >= 0 && std::ranges::all_of(operands, continues_inner)) {
      loops.extents[inner] *= shape[static_cast<int>(dim)];
    } else {
      loops.dims.push_back(dim);
      loops.extents.push_back(shape[static_cast<int>(dim)]);
    }
  }
  return loops;
}

}  // namespace

void sweep(std::span<const Tensor* const> operands, const Box& box, bool may_stream,
           KernelRef<> kernel) {
  if (box.empty()) return;
  const SweepOrder loops = order_loops(operands, box.shape);
  const auto extent = [&](int loop) { return loop < loops.dims.size() ? loops.extents[loop] : 1; };
  const auto step = [&](const Tensor& operand, int loop) {
    return loop < loops.dims.size() ? operand.strides()[static_cast<int>(loops.dims[loop])] : 1;
  };

  Rows rows;
  rows.length = extent(0);
  rows.count = extent(1);
  const Device device = operands[0]->device();
  const int inner_loops = device.is_cpu() ? 2 : 3;
  rows.planes = device.is_cpu() ? 1 : extent(2);
  rows.stream = device.is_cpu() ? nullptr : current_stream(device).handle;
  rows.is_dense =
      std::ranges::all_of(operands, [&](const Tensor* operand) { return step(*operand, 0) == 1; });
  rows.is_row_major = std::ranges::all_of(operands, [](const Tensor* operand) {
    return operand->ndim() == 0 || operand->strides()[operand->ndim() - 1] == 1;
  });

  Shape outer;  // The outermost loop comes first.
  for (int loop = loops.dims.size() - 1; loop >= inner_loops; --loop)
    outer.push_back(loops.extents[loop]);
  Shape index = Shape::filled(outer.size(), 0);
  const int64_t item = item_size(operands[0]->dtype());
  const bool streams = may_stream && device.is_cpu() && is_worth_streaming(operands, rows);
  do {
    for (size_t i = 0; i < operands.size(); ++i) {
      const Tensor& operand = *operands[i];
      int64_t offset = dot(box.offset, operand.strides());
      for (int k = 0; k < index.size(); ++k) {
        offset += index[k] * step(operand, loops.dims.size() - 1 - k);
      }
      rows.operands[i] = {static_cast<std::byte*>(operand.raw_data()) + offset * item,
                          step(operand, 1), step(operand, 0), step(operand, 2)};
    }
    if (streams) {
      stream_rows_of(rows, operands.size(), item, kernel);
    } else if (device.is_cpu()) {
      kernel(rows);
    } else {
      cuda::driver().on_device(device, [&] { kernel(rows); });
    }
  } while (advance(index, outer));
}

}  // namespace shardtensor::internal
