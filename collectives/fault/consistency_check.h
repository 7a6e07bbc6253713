#pragma once

#include <optional>
#include <vector>

#include "shardtensor/collectives/p2p/channel.h"
#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

struct ConsistencyCheck {
  /// The channels that have failed on some rank.
  std::vector<const Channel*> failed;
  /// Set if the audit itself failed one.
  std::optional<Error> error;
};

/// Compares the ranks' books, and has the same result on all. A small message leaves whether or not
/// its peer expects it, so ranks that disagree can each finish their call; this fails the channels
/// on which that happened. Collective over `control`. No exchange is pending on `channels`, which
/// are in the same order on every rank.
ConsistencyCheck check_consistency(ProcessGroup& control, const char* operation,
                                   const std::vector<Channel*>& channels);

}  // namespace shardtensor::internal
