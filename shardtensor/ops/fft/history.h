#pragma once

// This file keeps the `TransformHistory` of spectra up to date.

#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/core/transform_history.h"

namespace shardtensor::internal {

struct HistoryUpdate {
  /// This is the history of the result, which is null if it has no entries.
  std::shared_ptr<const TransformHistory> history;
  /// If the transform finishes undoing others, this is the input of the earliest of those.
  std::optional<ShardSpec> origin;
};

/// Returns what follows from transforming `x` along `dims`, to a result of `result_shape`. It runs
/// inside an `OperatorCall`.
HistoryUpdate history_after(const ShardTensor& x, const std::vector<int>& dims, bool is_inverse,
                            const Shape& result_shape, bool keeps_low_modes);

}  // namespace shardtensor::internal
