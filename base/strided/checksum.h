#pragma once

#include <cstdint>

#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// A hash of the dtype, the shape and the elements, at about the speed of reading them. It does not
/// depend on the strides or the process. For a region on a GPU, it waits in the name of
/// `operation`.
uint64_t checksum(const char* operation, const Region& region);

}  // namespace shardtensor::internal
