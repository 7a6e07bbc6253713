#pragma once

// These are the common collectives over all members of a group, for callers that have regions
// rather than a plan.

#include "shardtensor/base/export.h"
#include "shardtensor/collectives/executor/executor.h"

namespace shardtensor::internal {

/// Returns once every member has made this call. On a GPU, that includes their work so far.
void barrier(ProcessGroup& group, const Signature& signature);

/// Copies the `data` of the world rank `root` to that of the other members.
void broadcast(ProcessGroup& group, Signature signature, int root, const Region& data);

/// Joins the members' one-dimensional inputs, which have the same length, in `output`.
void all_gather(ProcessGroup& group, const Signature& signature, const Region& input,
                const Region& output);

/// Gives every member the same bits. `input` and `output` do not overlap.
SHARDTENSOR_EXPORT void all_reduce(ProcessGroup& group, Signature signature, ReduceOp op,
                                   const Region& input, const Region& output,
                                   const Describe& describe = {});

}  // namespace shardtensor::internal
