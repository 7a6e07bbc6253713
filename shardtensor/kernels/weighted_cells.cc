#include "shardtensor/kernels/weighted_cells.h"

#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/rows.h"

namespace shardtensor::internal {
namespace {

// Matches each point with the cell of one of its taps, if it has that tap.
RowMap cells_of_tap(const Tensor& cells, int64_t tap) {
  const auto* all = cells.elements<int64_t>();
  std::vector<int64_t> rows;
  std::vector<int64_t> places;
  for (int64_t point = 0; point < cells.shape()[0]; ++point) {
    const int64_t cell = all[point * cells.shape()[1] + tap];
    if (cell < 0) continue;
    rows.push_back(cell);
    places.push_back(point);
  }
  return RowMap(std::move(rows), std::move(places));
}

// A device without a kernel for this takes or adds rows, for one tap at a time.
void pass_through_taps(const Tensor& values, const Tensor& table, const Tensor& cells,
                       const Tensor& weights, bool is_adjoint) {
  if (values.numel() == 0) return;
  if (const auto kernel = kernels_for(values.device()).weigh_cells)
    return kernel(values, table, cells, weights, is_adjoint);
  const DType dtype = values.dtype();
  const Tensor by_channel = values.transpose(0, 1);
  const Shape& shape = by_channel.shape();
  const Tensor factors =
      reshaped(weights.to(values.device()), {shape[1], shape[2], weights.shape()[1]});
  const Tensor terms = Tensor::empty(shape, dtype, values.device());
  const Tensor list = reshaped(terms, {shape[0], cells.shape()[0]});
  if (!is_adjoint) values.fill(0);
  for (int64_t tap = 0; tap < cells.shape()[1]; ++tap) {
    if (is_adjoint) {
      apply(Function::kMultiply, dtype, terms, {by_channel, factors.select(2, tap)});
      cells_of_tap(cells, tap).add(table, list, 1);
      continue;
    }
    terms.fill(0);
    cells_of_tap(cells, tap).take(list, table, 1);
    apply(Function::kMultiply, dtype, terms, {terms, factors.select(2, tap)});
    apply(Function::kAdd, dtype, by_channel, {by_channel, terms});
  }
}

}  // namespace

void weigh_cells(const Tensor& values, const Tensor& table, const Tensor& cells,
                 const Tensor& weights) {
  pass_through_taps(values, table, cells, weights, /*is_adjoint=*/false);
}

void spread_to_cells(const Tensor& table, const Tensor& values, const Tensor& cells,
                     const Tensor& weights) {
  pass_through_taps(values, table, cells, weights, /*is_adjoint=*/true);
}

}  // namespace shardtensor::internal
