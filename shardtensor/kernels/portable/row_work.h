#pragma once

// These operations give each line of a compact tensor to a team of threads.

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/gpu/thread_block.h"

namespace shardtensor::internal {

/// A row that is long or sharded is cut into *segments*, each of which gets a team. One launch
/// summarises each segment. A second one combines the summaries, and writes the results.
struct RowSegments {
  enum class Step : uint8_t { kWholeRows, kSummarize, kFinish };

  Step step = Step::kWholeRows;
  /// This rank has so many rows, each of `count` segments with at most `most_columns` columns.
  int64_t rows;
  int64_t count = 1;
  int64_t most_columns;
  /// The summaries are [summary_count, summary_size, rows]. They are this rank's in the first step,
  /// and those of all the ranks that share the rows in the second.
  double* summaries = nullptr;
  int64_t summary_count = 0;
  int64_t summary_size = 0;
};

/// This is the softmax of each row, or its gradient. The `dtype` of its arguments is the one that
/// it computes in.
struct SoftmaxRows {
  /// With `kGradient`, the input is the softmax, and `kOut` gets the gradient of its operand.
  enum Array : uint8_t { kOut, kIn, kGradient };
  /// A segment's summary has its maximum, and the sum of its shifted exponentials.
  enum Statistic : uint8_t { kLargest, kTotal, kStatistics };

  cuda::Teams teams;
  RowSegments segments;
  /// The tensors are [outer, width, inner], and a row runs along the middle dimension.
  int64_t width;
  int64_t inner;
  DType dtypes[3];
  bool is_log;
};

/// This is a pass of a normalisation; see `RowNorm`.
struct NormRows {
  enum class Pass : uint8_t {
    kForward,
    kToValues,
    /// One work item per column of each group of rows sets its two entries of `kOut`.
    kToParameters,
  };
  /// The first three arrays have the `dtypes`, and the others are float64.
  enum Array : uint8_t { kOut, kValues, kGradient, kWeight, kBias, kMean, kRowScale, kVariance };
  /// A segment's summary has its number of columns, its mean and its standard deviation. Unlike a
  /// variance, none of those can overflow.
  enum Statistic : uint8_t { kColumns, kAverage, kSpread, kStatistics };

  Pass pass;
  cuda::Teams teams;
  RowSegments segments;
  int64_t width;
  int64_t channels;
  int64_t channels_per_row;
  DType dtypes[3];
  double eps = 0;
};

/// This finds where each line of an [outer, length, inner] tensor of reals first has its extreme,
/// or a NaN.
struct ExtremeSearch {
  enum Array : uint8_t { kPositions, kTerms };

  cuda::Teams teams;
  int64_t length;
  int64_t inner;
  bool is_max;
};

}  // namespace shardtensor::internal
