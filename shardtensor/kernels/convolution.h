#pragma once

#include "shardtensor/kernels/cpu/filter.h"

namespace shardtensor::internal {

/// For any number of tiles of one dtype, which is not a half. Nothing is conjugated. What a pass
/// sets is compact.
Convolve convolution(const Filter& filter);

}  // namespace shardtensor::internal
