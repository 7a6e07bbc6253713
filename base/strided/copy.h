#pragma once

#include <cstdint>

#include "shardtensor/base/export.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

enum class Stores : uint8_t {
  kCached,
  /// Stores bypass the cache and do not read the target first. This suits outputs too large to stay
  /// in cache.
  kStreaming,
};

/// This says how an output gets its values, which decides the size from which streaming pays.
enum class OutputSource : uint8_t {
  /// An exchange copies it from other ranks. From 8 MiB, such an output has left the cache by the
  /// time it is read.
  kReceived,
  /// A kernel of this rank computes it, and the next one may find it in the cache. It is streamed
  /// only if it also fills the last-level cache. Below that, a stencil with cached stores is as
  /// fast as a hand-written loop.
  kComputed,
};

/// Chooses the stores for an output of `bytes` in all that is written without being read.
Stores stores_for(int64_t bytes, OutputSource source);

/// Copies between regions of one shape, dtype and device that do not overlap.
SHARDTENSOR_EXPORT void copy(const Region& to, const Region& from, Stores stores = Stores::kCached);

/// Does a `memcpy` with streaming stores. Other cores may not see them before `finish_streaming`.
void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes);
void finish_streaming();

/// Sets every element of `to` to `value`, which has the region's dtype.
SHARDTENSOR_EXPORT void fill(const Region& to, const Scalar& value);

}  // namespace shardtensor::internal
