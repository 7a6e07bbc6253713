#pragma once

#include "shardtensor/core/redistribution.h"

namespace shardtensor::internal {

/// Does a move within one mesh as one of the backend's own collectives, if it is an all-reduce, an
/// even reduce-scatter or an even all-gather and `members` has that. Says whether it did, with the
/// same answer on every member.
bool run_as_native_collective(ProcessGroup& members, const Signature& signature, ShardView source,
                              ShardView target);

}  // namespace shardtensor::internal
