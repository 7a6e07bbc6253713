#include "shardtensor/base/memory/storage.h"

#include <utility>

#include "shardtensor/base/gpu/memory.h"

namespace shardtensor::internal {

Storage::Storage(int64_t bytes, Device device) : bytes_(bytes), device_(device) {
  if (device.is_cpu()) {
    pooled_ = Buffer(bytes);
    data_ = pooled_.data();
  } else if (bytes > 0) {
    of_cuda_ = std::make_unique<cuda::Memory>(cuda::Memory::Kind::kDevice, bytes, device);
    data_ = of_cuda_->data();
  }
}

Storage::Storage(int64_t bytes, PinnedFor pinned)
    : of_cuda_(std::make_unique<cuda::Memory>(cuda::Memory::Kind::kPinned, bytes, pinned.gpu)),
      data_(of_cuda_->data()),
      bytes_(bytes) {}

Storage::Storage(std::byte* borrowed, int64_t bytes, Device device,
                 std::shared_ptr<const void> owner)
    : owner_(std::move(owner)), data_(borrowed), bytes_(bytes), device_(device) {}

Storage::Storage(int64_t bytes, Unallocated /*unallocated*/) : bytes_(bytes) {}

Storage::~Storage() = default;

void Storage::keep_producer(std::shared_ptr<Producer> producer, int index) const {
  set_producer(producer.get(), index);
  owner_ = std::move(producer);
}

void Storage::allocate() const {
  pooled_ = Buffer(bytes_);
  data_ = pooled_.data();
}

bool Storage::swap_memory(const Storage& other) const {
  const auto is_movable = [](const Storage& storage) {
    return storage.pooled_.data() != nullptr && !storage.is_exposed();
  };
  if (bytes_ != other.bytes_ || !is_movable(*this) || !is_movable(other)) return false;
  std::swap(pooled_, other.pooled_);
  std::swap(data_, other.data_);
  return true;
}

bool Storage::is_private() const {
  return (pooled_.data() != nullptr || of_cuda_ != nullptr) && weak_from_this().use_count() == 1;
}

bool Storage::is_pinned() const { return of_cuda_ != nullptr && of_cuda_->is_pinned(); }

void Storage::record_use(Stream stream) const {
  if (of_cuda_ != nullptr) of_cuda_->record_use(stream);
}

}  // namespace shardtensor::internal
