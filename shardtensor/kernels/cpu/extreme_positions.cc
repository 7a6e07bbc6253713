// This file finds the positions of extremes along the middle dimension of [outer, length, inner].

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "shardtensor/base/strided/half_rows.h"
#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

// A line is searched in blocks of this many terms, and so many columns are searched together.
constexpr int64_t kTermsPerSearchBlock = 256;
constexpr int64_t kColumnsPerSearch = 1024;
// Vectors do not pay for a line that is shorter than this.
constexpr int64_t kShortestVectorSearch = 32;

// Maps terms to integers of which the best is the largest, since compilers vectorise the maximum of
// integers but not that of floats. NaN is best of all, and the two zeros are equal.
template <typename T>
struct TermRanking {
  using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  static constexpr Key kHighest = std::numeric_limits<Key>::max();
  static constexpr Key kLowest = std::numeric_limits<Key>::min();

  Key operator()(T term) const {
    const auto bits = std::bit_cast<Key>(term);
    if constexpr (std::is_integral_v<T>) {
      return bits ^ inversion;
    } else {
      const Key magnitude = bits & kHighest;
      // Shifts make the masks, since a comparison would become a branch and stop the vectorising.
      constexpr int kSignShift = std::numeric_limits<Key>::digits;
      const Key sign = bits >> kSignShift;
      const Key is_nan =
          (std::bit_cast<Key>(std::numeric_limits<T>::infinity()) - magnitude) >> kSignShift;
      const Key ordered = ((magnitude ^ sign) - sign) ^ inversion;
      return (ordered & ~is_nan) | (kHighest & is_nan);
    }
  }

  Key inversion;  // All its bits are set to find the least term.
};

template <typename T>
int64_t search_short_line(const T* terms, int64_t length, TermRanking<T> key_of) {
  auto best = key_of(terms[0]);
  int64_t position = 0;
  for (int64_t i = 1; i < length; ++i) {
    const auto key = key_of(terms[i]);
    // A mask takes the place of a branch, which could not be predicted.
    position += (i - position) & -int64_t{key > best};
    best = std::max(best, key);
  }
  return position;
}

template <typename T>
int64_t search_long_line(const T* terms, int64_t length, TermRanking<T> key_of) {
  auto best = TermRanking<T>::kLowest;
  int64_t position = 0;
  for (int64_t start = 0; start < length; start += kTermsPerSearchBlock) {
    const int64_t end = std::min(start + kTermsPerSearchBlock, length);
    for (int64_t i = start; i < end; i += 64 / sizeof(T)) prefetch_beyond(terms + i, 4096);
    auto in_block = TermRanking<T>::kLowest;
    for (int64_t i = start; i < end; ++i) in_block = std::max(in_block, key_of(terms[i]));
    if (in_block > best) position = start;
    best = std::max(best, in_block);
  }
  while (key_of(terms[position]) != best) ++position;
  return position;
}

template <typename T>
void search_columns(int64_t* __restrict positions, const T* __restrict terms, int64_t length,
                    int64_t step, int64_t columns, TermRanking<T> key_of) {
  typename TermRanking<T>::Key best[kColumnsPerSearch];
  std::fill_n(best, columns, TermRanking<T>::kLowest);
  std::fill_n(positions, columns, 0);
  for (int64_t row = 0; row < length; ++row, terms += step) {
    for (int64_t i = 0; i < columns; ++i) {
      const auto key = key_of(terms[i]);
      positions[i] += (row - positions[i]) & -int64_t{key > best[i]};
      best[i] = std::max(best[i], key);
    }
  }
}

// A work item is one line, or a group of neighbouring columns.
template <typename T>
void search_items_as(ReduceOp op, int64_t* positions, const Tensor& terms, int64_t begin,
                     int64_t end) {
  const TermRanking<T> key_of = {op == ReduceOp::kMin ? -1 : 0};
  const T* values = terms.elements<T>();
  const int64_t length = terms.shape()[1];
  const int64_t inner = terms.shape()[2];
  const int64_t outer_step = terms.strides()[0];
  if (inner == 1) {
    for (int64_t line = begin; line < end; ++line) {
      const T* first = values + line * outer_step;
      positions[line] = length < kShortestVectorSearch ? search_short_line(first, length, key_of)
                                                       : search_long_line(first, length, key_of);
    }
    return;
  }
  const int64_t groups = ceil_div(inner, kColumnsPerSearch);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t outer = item / groups;
    const int64_t column = item % groups * kColumnsPerSearch;
    search_columns(positions + outer * inner + column, values + outer * outer_step + column, length,
                   terms.strides()[1], std::min(kColumnsPerSearch, inner - column), key_of);
  }
}

SHARDTENSOR_ALSO_IN_AVX512 void search_for_extremes(ReduceOp op, int64_t* positions,
                                                    const Tensor& terms, int64_t begin,
                                                    int64_t end) {
  if (terms.dtype() == DType::kFloat32) search_items_as<float>(op, positions, terms, begin, end);
  if (terms.dtype() == DType::kFloat64) search_items_as<double>(op, positions, terms, begin, end);
  if (terms.dtype() == DType::kInt32) search_items_as<int32_t>(op, positions, terms, begin, end);
  if (terms.dtype() == DType::kInt64) search_items_as<int64_t>(op, positions, terms, begin, end);
}

}  // namespace

bool find_extremes(ReduceOp op, const Tensor& positions, const Tensor& terms) {
  const DType dtype = is_half(terms.dtype()) ? DType::kFloat32 : terms.dtype();
  if (dtype != DType::kFloat32 && dtype != DType::kFloat64 && dtype != DType::kInt32 &&
      dtype != DType::kInt64)
    return false;
  const Shape& shape = terms.shape();
  const bool is_ready = dtype == terms.dtype() && terms.strides()[shape[2] == 1 ? 1 : 2] == 1;
  const Tensor dense = is_ready ? terms : terms.astype(dtype);
  auto* found = positions.elements<int64_t>();
  parallel_for(
      shape[0] * ceil_div(shape[2], kColumnsPerSearch), terms.numel(),
      [&](int64_t begin, int64_t end) { search_for_extremes(op, found, dense, begin, end); });
  return true;
}

}  // namespace shardtensor::internal::cpu
