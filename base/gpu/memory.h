#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "shardtensor/base/stream.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal::cuda {

/// Uninitialised memory on a GPU, or pinned on the host. Freeing it never waits: it is reused only
/// once the streams that use it have done the work that they had at that moment.
class Memory {
 public:
  enum class Kind : uint8_t { kDevice, kPinned };

  /// Memory on a GPU is used by that GPU's current stream from the start. For pinned memory,
  /// `device` is a GPU that the process uses anyway. Throws `kOutOfMemory` or `kUnavailable`.
  Memory(Kind kind, int64_t bytes, Device device);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  std::byte* data() const { return data_; }
  bool is_pinned() const { return kind_ == Kind::kPinned; }
  /// Thread-safe.
  void record_use(Stream stream);

 private:
  Kind kind_;
  int64_t bytes_;
  Device device_;
  std::byte* data_ = nullptr;
  std::mutex mutex_;
  std::vector<Stream> users_;
};

/// Hands cached GPU and pinned memory back, if CUDA is in use.
void release_cached();

// Copies between regions of one shape and dtype, on the GPU's current stream.

/// Waits for the GPU only to keep its staging within 256 MiB. It has read `from` when it returns,
/// unless `is_in_place` lets the GPU read it later where it is compact and pinned.
void upload(const Region& to, const Region& from, bool is_in_place = false);
/// Waits in the name of `operation`, unless `is_in_place`, for which `to` is compact and pinned.
void download(const char* operation, const Region& to, const Region& from,
              bool is_in_place = false);

}  // namespace shardtensor::internal::cuda
