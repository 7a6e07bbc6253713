#include "shardtensor/kernels/sparse_block.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/kernels/portable/sparse_item.h"

namespace shardtensor::internal {
namespace {

// Rows are sorted by length, so that the processor can predict where each ends. They move only
// within a window of about this many rows and entries, which keeps the dense operands in cache.
constexpr int64_t kSparseWindow = 1 << 14;

Tensor int32s_on(Device device, const std::vector<int32_t>& values) {
  return borrow(const_cast<int32_t*>(values.data()), {values.size()}).to(device);
}

// Calls `fn(row)` on the stored rows in order. The last of the `runs` marks their end.
template <typename Fn>
void for_each_stored_row(std::span<const SparseWork::Run> runs, Fn fn) {
  for (size_t run = 0; run + 1 < runs.size(); ++run) {
    for (int64_t slot = runs[run].first_slot; slot < runs[run + 1].first_slot; ++slot)
      fn(sparse_row(&runs[run], slot));
  }
}

}  // namespace

SparseBlock::SparseBlock(const Pattern& pattern, bool adds, Device device,
                         std::vector<int32_t>& places)
    : row_count_(std::ssize(pattern.starts) - 1), column_count_(pattern.column_count), adds_(adds) {
  const auto length_of = [&](int32_t row) {
    return static_cast<int32_t>(pattern.starts[row + 1] - pattern.starts[row]);
  };
  std::vector<SparseWork::Run> runs;
  std::vector<int32_t> rows;
  int32_t entry = 0;
  for (int32_t next = 0; next < row_count_;) {
    const auto first = static_cast<int32_t>(rows.size());
    for (int64_t size = 0; next < row_count_ && size < kSparseWindow; ++next) {
      if (adds && length_of(next) == 0) continue;
      rows.push_back(next);
      size += 1 + length_of(next);
    }
    std::ranges::stable_sort(rows.begin() + first, rows.end(), {}, length_of);
    for (int32_t slot = first; slot < std::ssize(rows); ++slot) {
      const int32_t length = length_of(rows[slot]);
      if (slot == first || length != runs.back().length) runs.push_back({slot, entry, length});
      entry += length;
    }
  }
  runs.push_back({static_cast<int32_t>(rows.size()), entry, 0});

  std::vector<int32_t> columns(pattern.columns.size());
  places.resize(columns.size());
  for_each_stored_row(runs, [&](const SparseRow& row) {
    const int64_t first = pattern.starts[rows[row.slot]];
    for (int64_t index = 0; index < row.length; ++index) {
      columns[row.entry(index)] = pattern.columns[first + index];
      places[first + index] = static_cast<int32_t>(row.entry(index));
    }
  });
  runs_ = Tensor::borrow(runs.data(), DType::kInt32, {runs.size(), 3}).to(device);
  rows_ = int32s_on(device, rows);
  columns_ = int32s_on(device, columns);
}

SparseBlock SparseBlock::transposed() const {
  const Tensor runs_on_host = runs_.to(Device::cpu());
  const std::span runs(static_cast<const SparseWork::Run*>(runs_on_host.raw_data()),
                       runs_.shape()[0]);
  const std::vector<int32_t> rows = rows_.to_vector<int32_t>();
  const std::vector<int32_t> columns = columns_.to_vector<int32_t>();

  Pattern pattern = {std::vector<int64_t>(column_count_ + 1), std::vector<int32_t>(columns.size()),
                     row_count_};
  for (const int32_t column : columns) ++pattern.starts[column + 1];
  std::partial_sum(pattern.starts.begin(), pattern.starts.end(), pattern.starts.begin());
  std::vector<int64_t> next = pattern.starts;
  std::vector<int32_t> origins(columns.size());
  for_each_stored_row(runs, [&](const SparseRow& row) {
    for (int64_t index = 0; index < row.length; ++index) {
      const int64_t given = next[columns[row.entry(index)]]++;
      pattern.columns[given] = rows[row.slot];
      origins[given] = static_cast<int32_t>(row.entry(index));
    }
  });

  std::vector<int32_t> places;
  SparseBlock block(pattern, /*adds=*/false, runs_.device(), places);
  std::vector<int32_t> value_places(places.size());
  for (size_t given = 0; given < places.size(); ++given)
    value_places[places[given]] = origins[given];
  block.places_ = int32s_on(runs_.device(), value_places);
  return block;
}

void SparseBlock::multiply(const Tensor& out, const Tensor& values, const Tensor& dense) const {
  run(adds_ ? SparseWork::Mode::kMultiplyAdd : SparseWork::Mode::kMultiply, values, out, dense);
}

void SparseBlock::sample(const Tensor& values, const Tensor& by_row,
                         const Tensor& by_column) const {
  run(SparseWork::Mode::kSample, values, by_row, by_column);
}

void SparseBlock::run(SparseWork::Mode mode, const Tensor& values, const Tensor& by_row,
                      const Tensor& by_column) const {
  const int64_t width = by_row.ndim() > 1 ? by_row.shape()[1] : 1;
  const int64_t items = rows_.numel() * (mode == SparseWork::Mode::kSample ? 1 : width);
  if (items == 0) return;
  kernels_for(by_row.device())
      .sparse({by_row.device(),
               by_row.dtype(),
               items,
               {address_of(values), address_of(by_row), address_of(by_column), address_of(runs_),
                address_of(rows_), address_of(columns_), address_of(places_)},
               {mode, runs_.shape()[0] - 1, width}});
}

}  // namespace shardtensor::internal
