#pragma once

// Two inputs with different placements may give spectra with the same ones. So a spectrum carries a
// *history*, from which its inverse transform learns where to return. A history affects only
// placements, and never values.

#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

struct TransformHistory {
  struct Entry {
    ShardSpec input;
    bool is_inverse;
    /// This has a bit for each dimension of the transform that no later one has run along.
    uint32_t dims;
  };

  /// The latest transform comes last.
  std::vector<Entry> entries;
};

struct HistoryUpdate {
  /// This is the history of the result, which is null if it has no entries.
  std::shared_ptr<const TransformHistory> history;
  /// If the transform finishes undoing others, this is the input of the earliest of those.
  std::optional<ShardSpec> origin;
};

/// Returns what follows from transforming `x` along `dims`, to a result of `result_shape`. It runs
/// inside an `OperatorCall`.
HistoryUpdate history_after(const ShardTensor& x, const std::vector<int>& dims, bool is_inverse,
                            const Shape& result_shape);

}  // namespace shardtensor::internal
