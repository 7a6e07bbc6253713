#pragma once

#include <cstdint>

#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

enum class Stores : uint8_t {
  kCached,
  kStreaming,  ///< Past the cache, without reading the target first: for outputs too big to stay.
};

/// Copies between regions of one shape, dtype and device that do not overlap.
void copy(const Region& to, const Region& from, Stores stores = Stores::kCached);

/// `memcpy` with `Stores::kStreaming`. Other cores may not see it before `finish_streaming`.
void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes);
void finish_streaming();

/// `value` has the region's dtype.
void fill(const Region& to, const Scalar& value);

}  // namespace shardtensor::internal
