#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// Holds a tensor that a gradient will need, and notices if it is overwritten before then.
class Saved final : private DeferredReader {
 public:
  Saved() = default;
  ~Saved() override { watch(nullptr, 0); }

  /// Shares the tensor's storage, but not its gradient.
  void keep(const ShardTensor& tensor);
  /// Leaves the value unset until `recompute` has run, which calls `keep`.
  void keep_later(std::function<void()> recompute);

  /// Returns the tensor. Throws in the name of `name` if it has been overwritten.
  const ShardTensor& get(const char* name);

 private:
  void on_exposure() override;
  void keep_copy(Tensor shard);

  ShardTensor value_;
  uint64_t version_ = 0;
  /// The checksum is set if the program has a pointer to the elements, through which it may write.
  std::optional<uint64_t> checksum_;
  std::function<void()> recompute_;
};

}  // namespace shardtensor::internal
