#pragma once

#include <cstdint>

namespace shardtensor::internal {

/// These values index the rows of the coefficients of `map_deviations`.
enum Coefficient : uint8_t {
  kCenter,
  kScale,
  kResidual,
  kSlope,
  kOffset,
  kExtraFactor,
  kCoefficients
};

}  // namespace shardtensor::internal
