#pragma once

#include <cstdint>

#include "shardtensor/base/export.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// Hashes the dtype, the shape and the elements, about as fast as reading them. The hash does not
/// depend on the strides or the process. For a region on a GPU this waits, and names `operation` in
/// any error.
SHARDTENSOR_EXPORT uint64_t checksum(const char* operation, const Region& region);

}  // namespace shardtensor::internal
