#pragma once

#include "shardtensor/mesh/halo_options.h"
#include "shardtensor/mesh/shard_spec.h"

namespace shardtensor::internal {

/// Returns `options` with a boundary for every dimension, and values of `dtype`. Throws in the name
/// of `operation` unless they suit a tensor under `spec`.
HaloOptions checked_halo_options(const char* operation, HaloOptions options, const ShardSpec& spec,
                                 DType dtype);

/// Does the checks of `checked_halo_options` that concern walls, given a width and a boundary for
/// every dimension. It replaces the walls of dimensions that have no ghost cells with constants.
void check_walls(const char* operation, HaloOptions& options, const ShardSpec& spec, DType dtype);

/// Returns `options` with 0 at every constant edge and wall, as the halo of a derivative has.
inline HaloOptions without_constants(HaloOptions options) {
  for (Sides<Edge>& edges : options.boundary) {
    edges.before.value = edges.after.value = 0;
    edges.before.values = edges.after.values = nullptr;
  }
  return options;
}

}  // namespace shardtensor::internal
