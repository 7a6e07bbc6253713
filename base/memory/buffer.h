#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "shardtensor/base/export.h"

namespace shardtensor::internal {

/// A buffer owns uninitialised host memory from the pool, aligned to 64 bytes.
class Buffer {
 public:
  Buffer() = default;
  /// Throws `kOutOfMemory` if the memory cannot be had, even with the cache released.
  SHARDTENSOR_EXPORT explicit Buffer(int64_t bytes);

  std::byte* data() const { return data_.get(); }

 private:
  struct Release {
    SHARDTENSOR_EXPORT void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Release> data_;
};

}  // namespace shardtensor::internal
