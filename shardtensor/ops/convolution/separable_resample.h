#pragma once

// Pooling and interpolation are separable, so they take one dimension at a time.

#include <functional>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/resample.h"
#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// Describes how the results along one dimension come from the cells of their line. Indices are
/// global.
struct SeparableResample {
  int dim;
  int64_t extent;
  /// This maps a cut of the input to a cut of the result.
  std::function<int64_t(int64_t)> cut_for;
  /// This gives a range that covers the taps of `results` and of any subrange of them. The range
  /// may reach beyond the ends.
  std::function<Range(Range results)> positions_for;
  std::function<void(int64_t result, Taps& taps)> add_taps;
  /// This says whether the only result is the mean of the line, which then need not come to one
  /// rank.
  bool is_mean = false;
};

enum class Merging : uint8_t { kWeightedSum, kLargest };

/// Returns a new, differentiable tensor. Integers keep their dtype only if `keeps_integers` is set.
/// It runs inside an `OperatorCall`.
ShardTensor resample_separably(std::vector<SeparableResample> maps, const ShardTensor& x,
                               Merging merging, bool keeps_integers);

}  // namespace shardtensor::internal
