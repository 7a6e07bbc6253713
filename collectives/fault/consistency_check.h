#pragma once

#include <optional>
#include <vector>

#include "shardtensor/collectives/p2p/channel.h"
#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

struct ConsistencyCheck {
  /// The channels that have failed on some rank.
  std::vector<const Channel*> failed;
  /// The error, if the check itself made a channel fail.
  std::optional<Error> error;
};

/// Compares the ranks' counts of streams sent and received, and returns the same result on every
/// rank. A small message is sent whether or not its peer expects it, so ranks that disagree can
/// each finish their call. This check fails the channels on which that happened.
///
/// Collective over `control`. The `channels` are in the same order on every rank, and have no
/// exchange pending.
ConsistencyCheck check_consistency(ProcessGroup& control, const char* operation,
                                   const std::vector<Channel*>& channels);

}  // namespace shardtensor::internal
