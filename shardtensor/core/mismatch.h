#pragma once

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/world.h"

namespace shardtensor::internal {

/// Runs `call`. Ranks compare only hashes, so if they disagree, each adds to the error what
/// `describe` says of its own arguments.
template <typename Call, typename Describe>
void explaining_mismatch(const World& world, Call call, Describe describe) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMismatch) throw;
    fail(error.code(), "%s (in this call, rank %d has %s)", error.what(), world.rank(), describe());
  }
}

}  // namespace shardtensor::internal
