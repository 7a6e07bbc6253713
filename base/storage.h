#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "shardtensor/base/buffer.h"
#include "shardtensor/base/stream.h"

namespace shardtensor::internal {

namespace cuda {
class Memory;
}  // namespace cuda

/// The memory that tensors share: from a device's pool, pinned, or borrowed from the host.
class Storage : public std::enable_shared_from_this<Storage> {
 public:
  struct PinnedFor {
    Device gpu;
  };

  /// With no bytes it makes no CUDA call, so a rank outside a mesh needs no GPU.
  explicit Storage(int64_t bytes, Device device = {});
  Storage(int64_t bytes, PinnedFor pinned);
  /// `lender`, if any, keeps the memory alive.
  Storage(std::byte* borrowed, int64_t bytes, Device device, std::shared_ptr<const void> lender);
  ~Storage();

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  Device device() const { return device_; }
  bool is_pinned() const;
  /// Whether it is from a pool, and just one tensor uses it.
  bool is_private() const;
  /// Counts the library's writes, so that a gradient can tell that a saved tensor has changed.
  uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void note_write() const { version_.fetch_add(1, std::memory_order_relaxed); }

  /// See `Tensor::record_stream`.
  void record_use(Stream stream) const;

 private:
  Buffer pooled_;
  std::unique_ptr<cuda::Memory> of_cuda_;
  std::shared_ptr<const void> lender_;
  std::byte* data_ = nullptr;
  int64_t bytes_;
  Device device_;
  mutable std::atomic<uint64_t> version_ = 0;
};

}  // namespace shardtensor::internal
