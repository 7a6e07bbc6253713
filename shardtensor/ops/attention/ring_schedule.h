#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/mesh/shard_spec.h"
#include "shardtensor/ops/attention/rows.h"
#include "shardtensor/planner/routes/ring_plan.h"

namespace shardtensor::internal {

/// This function works on the scores of some queries and some keys, which have the same batch and
/// key heads.
using ScoreVisitor =
    absl::FunctionRef<void(const AttentionRows& queries, const AttentionRows& keys)>;

/// Brings queries and keys together as `route` says, a block at a time. It calls `fn` on this
/// rank's own `queries` and `keys`, and then on each block that arrives with the rows of its own
/// that the block meets. The next block travels meanwhile. What `fn` adds to the outputs of a block
/// goes straight back to the block's holder.
///
/// Collective over the members of the specs' mesh, and heeds `no_communication`.
void run_attention_ring(const RingRoute& route, const ShardSpec& query_spec,
                        const ShardSpec& key_spec, const AttentionRows& queries,
                        const AttentionRows& keys, ScoreVisitor fn);

}  // namespace shardtensor::internal
