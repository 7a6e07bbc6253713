#pragma once

#include "shardtensor/collectives/algorithms/network.h"
#include "shardtensor/collectives/algorithms/schedule.h"

namespace shardtensor::internal {

/// Chooses the algorithm for a plan, and returns this rank's rounds of it. The choice depends only
/// on the pattern, the sizes, the dtypes and the network, so all participants make the same one.
/// This does not communicate, and reads nothing of `arrays` but their dtypes.
///
/// A small collective among n ranks takes at most 2 log2(n) + 2 messages from any of them. In a
/// large one, data cross between hosts as few times as they can.
Schedule select_algorithm(const CommPlan& plan, const Network& network, Arrays arrays);

}  // namespace shardtensor::internal
