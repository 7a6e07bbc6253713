#pragma once

// The dtype of sparse work is int64, or a real or complex one of at least single precision. Every
// sum runs in the order of the entries, so the number of threads does not change its bits.

#include "shardtensor/base/host_device.h"
#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/kernels/portable/sparse_args.h"

namespace shardtensor::internal {

/// A run's rows are stored in *slices* of this many, whose entries take turns, so that one vector
/// holds a value of each. The rows that are left over follow one after another.
inline constexpr int kSliceRows = 4;

/// A stored row has the entries `first`, `first + step` and so on.
struct SparseRow {
  SHARDTENSOR_FN int64_t entry(int64_t index) const { return first + index * step; }

  int64_t slot;
  int64_t first;
  int64_t step;
  int64_t length;
};

/// Returns the row at `slot`, which belongs to the run that `run` points to in the list of runs.
SHARDTENSOR_FN inline SparseRow sparse_row(const SparseWork::Run* run, int64_t slot) {
  const int64_t row = slot - run->first_slot;
  const int64_t lane = row & (kSliceRows - 1);
  if (slot - lane + kSliceRows > run[1].first_slot)
    return {slot, run->first_entry + row * run->length, 1, run->length};
  return {slot, run->first_entry + (row - lane) * run->length + lane, kSliceRows, run->length};
}

template <typename Fn>
SHARDTENSOR_FN void dispatch_sparse(DType dtype, Fn fn) {
  if (dtype == DType::kFloat64) fn(double());
  if (dtype == DType::kFloat32) fn(float());
  if (dtype == DType::kComplex128) fn(Complex<double>());
  if (dtype == DType::kComplex64) fn(Complex<float>());
  if (dtype == DType::kInt64) fn(int64_t());
}

template <typename T>
SHARDTENSOR_FN T plus_product(T sum, T a, T b) {
  return combined<ReduceOp::kSum>(sum, combined<ReduceOp::kProduct>(a, b));
}

/// Holds the arrays of some `SparseWork` with their types, and does the work of single rows.
template <typename T>
struct SparseArrays {
  SHARDTENSOR_FN explicit SparseArrays(const CompactArgs<SparseWork>& args)
      : values(args.array<T>(SparseWork::kValues)),
        by_row(args.array<T>(SparseWork::kByRow)),
        by_column(args.array<T>(SparseWork::kByColumn)),
        rows(args.array<int32_t>(SparseWork::kRows)),
        columns(args.array<int32_t>(SparseWork::kColumns)),
        places(args.array<int32_t>(SparseWork::kPlaces)),
        width(args.operation.width),
        adds(args.operation.mode == SparseWork::Mode::kMultiplyAdd) {}

  /// Computes `kWidth` columns of the product, from `first` on.
  template <int kWidth>
  SHARDTENSOR_FN void multiply(const SparseRow& row, int64_t first) const {
    T* results = by_row + rows[row.slot] * width + first;
    T sums[kWidth];
    for (int i = 0; i < kWidth; ++i) sums[i] = adds ? results[i] : T();
    for (int64_t index = 0; index < row.length; ++index) {
      const int64_t entry = row.entry(index);
      const T value = values[places != nullptr ? places[entry] : entry];
      const T* factors = by_column + columns[entry] * width + first;
      for (int i = 0; i < kWidth; ++i) sums[i] = plus_product(sums[i], value, factors[i]);
    }
    for (int i = 0; i < kWidth; ++i) results[i] = sums[i];
  }

  /// Sets the values of the row's entries. The block has no `places`.
  SHARDTENSOR_FN void sample(const SparseRow& row) const {
    const T* left = by_row + rows[row.slot] * width;
    for (int64_t index = 0; index < row.length; ++index) {
      const T* right = by_column + columns[row.entry(index)] * width;
      T sum = T();
      for (int64_t i = 0; i < width; ++i) sum = plus_product(sum, left[i], right[i]);
      values[row.entry(index)] = sum;
    }
  }

  T* values;
  T* by_row;
  const T* by_column;
  const int32_t* rows;
  const int32_t* columns;
  const int32_t* places;
  int64_t width;
  bool adds;
};

/// A work item is one element of a product, or one row to sample.
SHARDTENSOR_FN inline void sparse_item(const CompactArgs<SparseWork>& args, int64_t item) {
  const SparseWork& work = args.operation;
  const bool samples = work.mode == SparseWork::Mode::kSample;
  const int64_t slot = samples ? item : item / work.width;
  const auto* run = args.array<SparseWork::Run>(SparseWork::kRuns);
  for (int64_t count = work.runs; count > 1; count -= count / 2) {
    if (run[count / 2].first_slot <= slot) run += count / 2;
  }
  const SparseRow row = sparse_row(run, slot);
  dispatch_sparse(args.dtype, [&](auto zero) {
    const SparseArrays<decltype(zero)> arrays(args);
    samples ? arrays.sample(row) : arrays.template multiply<1>(row, item % work.width);
  });
}

}  // namespace shardtensor::internal
