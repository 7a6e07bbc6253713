#pragma once

#include "shardtensor/kernels/cpu/filter.h"

namespace shardtensor::internal {

/// One pass, for any number of tiles of the weight's dtype, which is not a half. Nothing is
/// conjugated. An input that the pass sets is compact.
Convolve convolution(ConvolutionPass pass, const Filter& filter);

}  // namespace shardtensor::internal
