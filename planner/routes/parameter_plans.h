#pragma once

// These routes move many of a model's tensors in one collective.

#include <span>
#include <vector>

#include "shardtensor/collectives/comm_plan.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// Returns the ranks along `axes` from the one at `place`, in row-major order.
Participants participants_along(const MeshTopology& topology, const std::vector<int>& axes,
                                const Coordinate& place);

/// Plans gathering tensors that only `axis` shards, for the rank at `place`. Array 2i is the rank's
/// shard of tensor i, and array 2i + 1 is the whole tensor.
CommPlan plan_parameter_gather(std::span<const Layout* const> layouts, int axis,
                               const Coordinate& place);

/// Plans summing a bucket of gradients from the flat array 1 into the flat array 0. If there is one
/// length, all participants want the same sums. Otherwise each has a length, and array 1 holds the
/// terms for each in turn.
CommPlan plan_gradient_sums(Participants participants, std::span<const int64_t> lengths);

}  // namespace shardtensor::internal
