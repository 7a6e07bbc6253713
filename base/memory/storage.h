#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/stream.h"

namespace shardtensor::internal {

namespace cuda {
class Memory;
}  // namespace cuda

class Storage;

/// Something that holds a storage only to read it later, as the gradient of an operator does.
class LaterReader {
 public:
  LaterReader(const LaterReader&) = delete;
  LaterReader& operator=(const LaterReader&) = delete;

  /// The program is about to get its first pointer to the storage.
  virtual void on_exposure() = 0;

 protected:
  LaterReader() = default;
  virtual ~LaterReader() = default;

  /// Says that this holds so many `references` to `storage`, or none if that is null. A subclass
  /// says the latter before it lets go of them.
  void watch(const Storage* storage, int references);

 private:
  friend class Storage;

  const Storage* storage_ = nullptr;
  int references_ = 0;
  LaterReader* previous_ = nullptr;
  LaterReader* next_ = nullptr;
};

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
  /// Comes before each of those writes. It completes a transfer that is using the storage, and
  /// throws in the name of `operation` if the write was meant for the source of this copy.
  void begin_write(const char* operation) const {
    if (copy_mark_ != nullptr || finish_transfer_ != nullptr) prepare_write(operation);
    version_.fetch_add(1, std::memory_order_relaxed);
  }

  /// Says that `operation` made this from `source`, where NumPy would have made a view. Writes then
  /// throw for as long as the program uses `source`, or what that was itself such a copy of.
  void mark_as_copy(const char* operation, const Storage& source) const;
  void clear_copy_mark() const { copy_mark_ = nullptr; }
  /// Whether a write would throw now, for that reason.
  bool refuses_writes() const;
  /// Has the next write call `finish` first. One that was set earlier is called now.
  void finish_before_writing(std::function<void()> finish) const;

  /// Says that the program has a pointer to the memory, and so may write to it unseen.
  void expose() const;
  bool is_exposed() const { return is_exposed_.load(std::memory_order_relaxed); }

  /// See `Tensor::record_stream`.
  void record_use(Stream stream) const;

 private:
  friend class LaterReader;

  struct CopyMark {
    const char* operation;
    std::weak_ptr<const Storage> source;
    std::weak_ptr<const Storage> first_source;
  };

  /// Whether anything but a `LaterReader` holds it.
  static bool is_in_use(const std::weak_ptr<const Storage>& storage);
  void prepare_write(const char* operation) const;

  Buffer pooled_;
  std::unique_ptr<cuda::Memory> of_cuda_;
  std::shared_ptr<const void> lender_;
  std::byte* data_ = nullptr;
  int64_t bytes_;
  Device device_;
  mutable std::atomic<uint64_t> version_ = 0;
  mutable std::atomic<bool> is_exposed_ = false;
  mutable std::unique_ptr<CopyMark> copy_mark_;
  mutable std::function<void()> finish_transfer_;
  mutable LaterReader* readers_ = nullptr;
  mutable int64_t readers_references_ = 0;
};

}  // namespace shardtensor::internal
