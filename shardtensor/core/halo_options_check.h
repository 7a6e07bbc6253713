#pragma once

#include "shardtensor/base/shape.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor::internal {

/// Returns `options` with a boundary for every dimension, and values of `dtype`. Throws in the name
/// of `operation` unless they suit a tensor of `shape`.
HaloOptions checked_halo_options(const char* operation, HaloOptions options, const Shape& shape,
                                 DType dtype);

/// Returns `options` with 0 at every constant edge, as the halo of a derivative has.
inline HaloOptions without_constants(HaloOptions options) {
  for (Sides<Edge>& edges : options.boundary) edges.before.value = edges.after.value = 0;
  return options;
}

}  // namespace shardtensor::internal
