#pragma once

#include <cstdint>

namespace shardtensor::internal {

/// One loop over a pair of regions. Steps are in bytes.
struct Loop {
  int64_t extent;
  int64_t to_step;
  int64_t from_step;
};

}  // namespace shardtensor::internal
