#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <forward_list>
#include <new>
#include <utility>

#include "shardtensor/core/primitive.h"
#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal {

/// Lines up the tensors of one elementwise call, and its target, as the span that a primitive
/// takes.
///
/// Counting two references and dropping them again takes a fifth of the time of a small `a + b`. So
/// the span holds bitwise copies of the handles, which are never assigned to or destroyed. Copying
/// one of them gives an ordinary handle.
class OperandHandles {
 public:
  OperandHandles() {}  // If this were defaulted, `{}` would clear the bytes.
  OperandHandles(const OperandHandles&) = delete;
  OperandHandles& operator=(const OperandHandles&) = delete;
  ~OperandHandles() = default;

  /// Appends a handle that stays as it is for as long as this object lives.
  void borrow(const ShardTensor& tensor) { set(size_++, tensor); }
  /// Appends a handle that this object keeps.
  void keep(ShardTensor tensor) { replace(size_++, std::move(tensor)); }
  void replace(size_t index, ShardTensor tensor) {
    set(index, kept_.emplace_front(std::move(tensor)));
  }

  Inputs all() const {
    return {std::launder(reinterpret_cast<const ShardTensor*>(bytes_.data())), size_};
  }

 private:
  void set(size_t index, const ShardTensor& tensor) {
    std::memcpy(&bytes_[index * sizeof tensor], static_cast<const void*>(&tensor), sizeof tensor);
  }

  alignas(ShardTensor) std::array<std::byte, (kMostOperands + 1) * sizeof(ShardTensor)> bytes_;
  size_t size_ = 0;
  std::forward_list<ShardTensor> kept_;
};

}  // namespace shardtensor::internal
