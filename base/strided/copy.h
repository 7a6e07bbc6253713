#pragma once

#include <cstdint>

#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

enum class Stores : uint8_t {
  kCached,
  /// Stores bypass the cache and do not read the target first. This suits outputs too large to stay
  /// in cache.
  kStreaming,
};

/// Copies between regions of one shape, dtype and device that do not overlap.
void copy(const Region& to, const Region& from, Stores stores = Stores::kCached);

/// Does a `memcpy` with streaming stores. Other cores may not see them before `finish_streaming`.
void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes);
void finish_streaming();

/// Sets every element of `to` to `value`, which has the region's dtype.
void fill(const Region& to, const Scalar& value);

}  // namespace shardtensor::internal
