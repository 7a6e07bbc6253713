#pragma once

// The dtype of sparse work is int64, or a real or complex one of at least single precision. Every
// sum runs in the order of the entries, so all devices and numbers of threads give the same bits.

#include "shardtensor/base/host_device.h"
#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/kernels/portable/sparse_args.h"

namespace shardtensor::internal {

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

/// Holds the arrays of some `SparseWork` with their types, and computes parts of it.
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

  /// Computes `kWidth` columns of the product, from `first` on, for `kRows` rows of one `length`.
  /// Those start at `slot`, and their entries at `entry`.
  template <int kRows, int kWidth>
  SHARDTENSOR_FN void multiply(int64_t slot, int64_t entry, int64_t length, int64_t first) const {
    T sums[kRows][kWidth];
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i < kWidth; ++i)
        sums[row][i] = adds ? by_row[rows[slot + row] * width + first + i] : T();
    }
    for (const int64_t end = entry + length; entry < end; ++entry) {
      for (int row = 0; row < kRows; ++row) {
        const int64_t at = entry + row * length;
        const T value = values[places != nullptr ? places[at] : at];
        const T* factors = by_column + columns[at] * width + first;
        for (int i = 0; i < kWidth; ++i)
          sums[row][i] = plus_product(sums[row][i], value, factors[i]);
      }
    }
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i < kWidth; ++i) by_row[rows[slot + row] * width + first + i] = sums[row][i];
    }
  }

  /// Sets the values of one row's entries. The block has no `places`.
  SHARDTENSOR_FN void sample(int64_t slot, int64_t entry, int64_t length) const {
    const T* left = by_row + rows[slot] * width;
    for (const int64_t end = entry + length; entry < end; ++entry) {
      const T* right = by_column + columns[entry] * width;
      T sum = T();
      for (int64_t i = 0; i < width; ++i) sum = plus_product(sum, left[i], right[i]);
      values[entry] = sum;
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
  const int64_t entry = run->first_entry + (slot - run->first_slot) * run->length;
  dispatch_sparse(args.dtype, [&](auto zero) {
    const SparseArrays<decltype(zero)> arrays(args);
    samples ? arrays.sample(slot, entry, run->length)
            : arrays.template multiply<1, 1>(slot, entry, run->length, item % work.width);
  });
}

}  // namespace shardtensor::internal
