#pragma once

#include <cstdint>
#include <memory>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Records what has been done to the handles of one group.
struct HandleEvents {
  /// This says whether one of the handles was pointed at another tensor.
  bool was_assigned = false;
  /// This counts how often a handle that is marked as registered was pointed at another tensor, or
  /// was moved into another variable as by `std::swap`.
  int64_t replacements = 0;
};

/// Returns another handle on `tensor`. That handle and its copies make a group, which has a
/// reference count of its own and records its `events`. The whole group counts as one copy of
/// `tensor`.
ShardTensor new_handle_group(const ShardTensor& tensor, std::shared_ptr<HandleEvents> events);

/// Returns the events of the group that `handle` is in, or null if the tensor has no groups.
HandleEvents* events_of(const std::shared_ptr<const TensorState>& handle);

}  // namespace shardtensor::internal
