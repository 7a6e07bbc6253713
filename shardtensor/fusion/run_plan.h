#pragma once

#include <span>

#include "shardtensor/collectives/p2p/signature.h"
#include "shardtensor/fusion/fusion_plan.h"

namespace shardtensor::internal {

/// Computes the results of a request in fused groups. `shards` has a row-major tensor for each
/// result, which is unused for a store. What is kept for later becomes an input of the graph.
///
/// If the results need an expression that communicates, this is collective, and all ranks have to
/// have the same graph and request. Errors then name `operation`.
void run_fused(const char* operation, ExpressionGraph& graph, const Request& request,
               std::span<const Tensor> shards);

}  // namespace shardtensor::internal
