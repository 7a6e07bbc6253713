#pragma once

// These functions choose the layouts that a distributed transform passes through.

#include <optional>
#include <vector>

#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/fft/spectral.h"

namespace shardtensor::internal {

/// Takes out of `pending` the steps that can run under this spec, and returns them.
std::vector<TransformStep> take_ready(std::vector<TransformStep>& pending, const SpecBuilder& spec);

/// Returns the spec to move to when none of the `pending` steps of `plan` can run under `spec`. It
/// begins a way to the plan's end that has the fewest moves. Returns nothing if making the first
/// step's dimension whole would leave ranks idle that need not be.
std::optional<ShardSpec> next_transpose(const ShardSpec& spec, const TransformPlan& plan,
                                        const std::vector<TransformStep>& pending);

/// Returns `spec` with other placements. A dimension whose axes change gets the cuts of `goal` if
/// those fit, and otherwise the default cuts.
ShardSpec placed_like(const ShardSpec& spec, const std::vector<Placement>& placements,
                      const std::optional<ShardSpec>& goal);

}  // namespace shardtensor::internal
