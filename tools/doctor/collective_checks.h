#pragma once

#include <functional>
#include <vector>

#include "shardtensor/collectives/process_group.h"

namespace shardtensor::tools {

struct CollectiveCheck {
  const char* name;
  /// Runs the collective on about `length` elements per rank, and says whether this rank got the
  /// right values.
  std::function<bool(internal::ProcessGroup& group, int64_t length)> passes;
};

/// Returns a check for each collective of a group of all ranks.
std::vector<CollectiveCheck> collective_checks();

}  // namespace shardtensor::tools
