#pragma once

// These functions sort and search the lines of [lines, length] tensors. portable/ordering.h
// explains words and keys.

#include <optional>

#include "shardtensor/kernels/portable/ordering.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

enum class SortOrder : uint8_t {
  kAscending,     ///< NaN comes last.
  kDescending,    ///< NaN comes last.
  kLargestFirst,  ///< NaN comes first.
};

KeyOrder key_order(DType dtype, SortOrder order);

/// Returns the compact words of real `values`. It copies only if it has to.
Tensor as_words(const Tensor& values);
/// This is the inverse of `as_words`.
Tensor from_words(const Tensor& words, DType dtype);

/// Holds compact words, and optionally an int64 position for each.
struct SortLines {
  /// Returns unset words of the dtype and device of `like`.
  static SortLines empty(const Shape& shape, const Tensor& like, bool has_positions);

  Tensor words;
  Tensor positions = {};
};

/// Returns the first `kept` words of each line's stable order. If `first_position` is given, the
/// result has positions: those of `lines`, or else the words' indices plus `first_position`.
SortLines sorted_lines(const SortLines& lines, const KeyOrder& order, int64_t kept,
                       std::optional<int64_t> first_position);

/// Merges the sorted runs [begin, middle) and [middle, end) of the elements of `in` into the same
/// range of `out`. Among equal keys, the first run comes first.
void merge_runs(const SortLines& out, const SortLines& in, const KeyOrder& order, int64_t begin,
                int64_t middle, int64_t end);

/// Describes a search for compact words.
struct Needles {
  /// These have the shape [lines, count], unless `lines` gives the line of each as an int64.
  Tensor words;
  KeyOrder order = {};
  /// This says whether the words that equal a needle precede it.
  bool counts_equal = false;
  Tensor lines = {};
};

/// Returns, for each needle, `first_position` plus the number of words that precede it in its line
/// of `sorted`.
Tensor search_lines(const Tensor& sorted, const KeyOrder& order, const Needles& needles,
                    int64_t first_position = 0);

}  // namespace shardtensor::internal
