#pragma once

#include "shardtensor/nn/parallel/parameter_overrides.h"

namespace shardtensor::internal {

/// Returns the replicated `spec` with `axis` sharding the dimension that it cuts most evenly, if
/// there is one.
ShardSpec sharded_along(const ShardSpec& spec, int axis);

/// Returns a replicated copy of each parameter that only `axis` shards. The copies travel in one
/// round per mesh, and pass their gradients on to the originals. Collective.
std::vector<ParameterOverride> gathered_along(const char* name, const nn::NamedTensors& parameters,
                                              int axis);

}  // namespace shardtensor::internal
