#pragma once

// Pooling and interpolation are separable, so they take one dimension at a time.

#include <functional>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/resample.h"
#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// How the results along one dimension come from the cells of their line. Indices are global.
struct SeparableResample {
  int dim;
  int64_t extent;
  /// Where a cut of the input goes.
  std::function<int64_t(int64_t)> cut_for;
  /// Covers the taps of some results, and of any fewer. It may reach beyond the ends.
  std::function<Range(Range results)> positions_for;
  std::function<void(int64_t result, Taps& taps)> add_taps;
  /// Whether its one result is the mean of the line, which then need not come to one rank.
  bool is_mean = false;
};

enum class Merging : uint8_t { kWeightedSum, kLargest };

/// A new tensor, with a gradient. Integers stay so only if `keeps_integers`. Runs inside an
/// `OperatorCall`.
ShardTensor resample_separably(std::vector<SeparableResample> maps, const ShardTensor& x,
                               Merging merging, bool keeps_integers);

}  // namespace shardtensor::internal
