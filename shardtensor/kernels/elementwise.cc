#include "shardtensor/kernels/elementwise.h"

#include <algorithm>
#include <array>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/kernels/tiles.h"

namespace shardtensor::internal {
namespace {

// The size of a slab must not depend on the number of threads, or the bits of a sum would.
constexpr int64_t kCpuSlab = 1 << 16;
constexpr int64_t kGpuSlab = 1 << 24;

// If `tensor`, broadcast to `shape`, just repeats its own consecutive elements of that dtype, this
// returns their number. Otherwise it returns 0.
inline int64_t dense_period(const Tensor& tensor, DType dtype, const Shape& shape) {
  if (tensor.dtype() != dtype) return 0;
  int64_t period = 1;
  bool repeats = false;
  for (int dim = tensor.ndim() - 1, of_shape = shape.size() - 1; dim >= 0; --dim, --of_shape) {
    const int64_t extent = tensor.shape()[dim];
    if (extent != 1 && (repeats || tensor.strides()[dim] != period)) return 0;
    repeats = repeats || of_shape < 0 || extent != shape[of_shape];
    period *= extent;
  }
  return period;
}

// Dense operands, the usual case, need no tiles, which would be most of the cost of a small
// operation.
bool apply_if_dense(Function function, DType dtype, const Tensor& out,
                    std::span<const Argument> operands) {
  const int64_t count = dense_period(out, dtype, out.shape());
  if (count == 0 || is_predicate(function) || function == Function::kWhere) return false;
  const int64_t item = item_size(dtype);
  const auto data_of = [&](const Tensor& tensor) {
    return tensor.storage().data() + tensor.storage_offset() * item;
  };
  std::array<cpu::DenseOperand, kMostOperands> dense = {};
  for (size_t index = 0; index < operands.size(); ++index) {
    const Tensor* tensor = operands[index].tensor();
    const Scalar& value = operands[index].value();
    if (tensor != nullptr) {
      const bool is_like_out = tensor->dtype() == dtype && tensor->shape() == out.shape() &&
                               tensor->strides() == out.strides();
      dense[index] = {data_of(*tensor),
                      is_like_out ? count : dense_period(*tensor, dtype, out.shape())};
    } else if (value.dtype() == dtype) {
      dense[index] = {value.data(), 1};
    }
    if (dense[index].period == 0) return false;
  }
  cpu::apply_densely(function, dtype, count, data_of(out), std::span(dense).first(operands.size()));
  return true;
}

void apply_strided(Function function, DType working, const Tensor& out,
                   std::span<const Argument> operands) {
  std::array<Region, kMostOperands + 1> regions;
  regions[0] = out.region();
  for (size_t index = 0; index < operands.size(); ++index)
    regions[index + 1] = expanded(operands[index].region(), out.shape());
  kernels_for(out.device()).apply(function, working, std::span(regions).first(operands.size() + 1));
}

}  // namespace

void apply(Function function, DType dtype, const Tensor& out, std::span<const Argument> operands) {
  if (out.numel() == 0) return;
  const DType working = working_dtype(dtype);
  const DType stored = working == DType::kFloat32 && is_half(out.dtype()) ? out.dtype() : working;
  if (out.device().is_cpu() && apply_if_dense(function, stored, out, operands)) return;
  apply_strided(function, working, out, operands);
}

Tensor applied(Function function, DType dtype, std::initializer_list<Argument> operands) {
  Shape shape;
  Device device;
  for (const Argument& operand : operands) {
    const Tensor* tensor = operand.tensor();
    if (tensor == nullptr) continue;
    device = tensor->device();
    while (shape.size() < tensor->ndim()) shape = with_dim(shape, 0, 1);
    for (int dim = 0; dim < tensor->ndim(); ++dim) {
      if (tensor->shape()[dim] != 1)
        shape[shape.size() - tensor->ndim() + dim] = tensor->shape()[dim];
    }
  }
  Tensor out = Tensor::empty(shape, is_predicate(function) ? DType::kBool : dtype, device);
  apply(function, dtype, out, operands);
  return out;
}

Tensor indices(const Shape& shape, int64_t first, const Shape& steps, Device device) {
  Tensor out = Tensor::empty(shape, DType::kInt64, device);
  if (out.numel() != 0) kernels_for(device).fill_indices(out, first, steps);
  return out;
}

void for_each_slab(const Tensor& tensor, absl::FunctionRef<void(const Box&)> fn) {
  const int64_t most = tensor.device().is_cpu() ? kCpuSlab : kGpuSlab;
  const Shape& shape = tensor.shape();
  if (tensor.numel() == 0) return;
  if (tensor.numel() <= most) return fn(whole(shape));
  for_each_tile_of(whole(shape), run_within(shape, most), fn);
}

}  // namespace shardtensor::internal
