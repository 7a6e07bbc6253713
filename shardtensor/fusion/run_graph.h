#pragma once

#include <span>

#include "shardtensor/fusion/fusion_plan.h"

namespace shardtensor::internal {

/// Does what `run_fused` does, but the ranks need not have the same graph. One of them may have
/// needed a value earlier than the others, or have done some work of its own.
///
/// It is collective if the graph has an expression that communicates. Over all their calls, the
/// ranks have to have the same such expressions in the same order, as they do in a correct program.
void run_graph(ExpressionGraph& graph, Request request, std::span<const Tensor> shards);

}  // namespace shardtensor::internal
