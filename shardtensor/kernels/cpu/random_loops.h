#pragma once

#include <cstdint>

#include "shardtensor/kernels/cpu/dense_loops.h"

namespace shardtensor::internal {

/// Returns the vectorised loop for `Function::kPhilox`, or null if there is none.
DenseLoop philox_loop();

/// Describes the values of one call of `normal`.
struct NormalDraw {
  uint64_t seed;
  /// These are Philox's call counters for the radius and the angle of the Box-Muller transform.
  uint64_t radius_call;
  uint64_t angle_call;
  float mean;
  float stddev;
};

/// A normal loop sets `count` values from their ascending positions, in one pass of float32
/// arithmetic.
using NormalLoop = void (*)(int64_t count, float* out, const int64_t* positions,
                            const NormalDraw& draw);

/// Returns the vectorised loop, or null if there is none.
NormalLoop normal_loop();

}  // namespace shardtensor::internal
