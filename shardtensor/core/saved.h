#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// A tensor that a gradient will need. It notices if the tensor is overwritten before then.
class Saved final : private DeferredReader {
 public:
  Saved() = default;
  ~Saved() override { watch(nullptr, 0); }

  /// Shares the tensor's storage, but not its gradient.
  void keep(const ShardTensor& tensor);
  /// Leaves it blank until `recompute` has run, which calls `keep`.
  void keep_later(std::function<void()> recompute);

  /// Throws in the name of `name` if it has been overwritten.
  const ShardTensor& get(const char* name);

 private:
  void on_exposure() override;

  ShardTensor value_;
  uint64_t version_ = 0;
  /// It is set if the program has a pointer to the elements, through which it may write.
  std::optional<uint64_t> checksum_;
  std::function<void()> recompute_;
};

}  // namespace shardtensor::internal
