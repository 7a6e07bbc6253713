#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

/// A source stands for storages that were freed after their use, and that a gradient can fetch
/// again, as those of a layer's gathered parameters are. Its methods are collective.
class SavedSource {
 public:
  virtual ~SavedSource() = default;

  /// Returns a tensor that fills storage number `index`. Throws in the name of `name` if the
  /// elements have been overwritten.
  virtual Tensor fetch(int index, const char* name) = 0;
  /// Starts fetching the storages, unless they are here or on their way.
  virtual void prefetch() = 0;
  /// Drops what has been fetched.
  virtual void release() noexcept = 0;
};

/// Says how a tensor lies in its storage, without keeping that alive.
struct PlaceInStorage {
  explicit PlaceInStorage(const Tensor& tensor)
      : dtype(tensor.dtype()),
        shape(tensor.shape()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()) {}

  /// Returns the view that lies in the same way in the storage of `other`.
  Tensor view_of(const Tensor& other) const {
    return other.restrided(dtype, shape, strides, offset);
  }

  DType dtype;
  Shape shape;
  Shape strides;
  int64_t offset;
};

/// Says where the storage of a tensor can be fetched. The source is null if it cannot be.
struct SavedOrigin {
  std::shared_ptr<SavedSource> source;
  int index = 0;
  /// If the tensor lies in a converted copy of what the source fetches, this makes that copy again.
  std::function<Tensor(const Tensor& fetched)> convert = nullptr;
};

class SavedSourceFinder {
 public:
  /// Returns the origin of a tensor that is being saved. All ranks get the same answer.
  virtual SavedOrigin origin_of(const ShardTensor& tensor) = 0;
  /// Records that `converted` is a new tensor with the spec and the values of `original`.
  virtual void note_conversion(const ShardTensor& original, const ShardTensor& converted) = 0;

 protected:
  ~SavedSourceFinder() = default;
};

/// Returns `converted`, which is `original` in another dtype. If a gradient can fetch `original`
/// again, it will then convert that again too, instead of keeping `converted`.
ShardTensor as_conversion_of(const ShardTensor& original, ShardTensor converted);

/// Holds a tensor that a gradient will need, and notices if it is overwritten before then.
class Saved final : private DeferredReader {
 public:
  Saved() = default;
  ~Saved() override { watch(nullptr, 0); }

  /// Shares the tensor's storage, but not its gradient. If the storage has a source, this holds
  /// only that.
  void keep(const ShardTensor& tensor);
  /// Leaves the value unset until `recompute` has run, which calls `keep`.
  void keep_later(std::function<void()> recompute);

  /// Returns the tensor. Throws in the name of `name` if it has been overwritten.
  ShardTensor get(const char* name);
  /// Returns a tensor that is in memory, whether or not it has been overwritten.
  const ShardTensor& unchecked() const { return value_; }
  /// Returns the source that `get` fetches the tensor from, or null.
  std::shared_ptr<SavedSource> source() const;

 private:
  struct Dropped;

  void on_exposure() override;
  void keep_copy(Tensor shard);

  ShardTensor value_;
  uint64_t version_ = 0;
  /// The checksum is set if the program has a pointer to the elements, through which it may write.
  std::optional<uint64_t> checksum_;
  std::function<void()> recompute_;
  /// This describes a tensor whose storage has a source. The value is then undefined.
  std::shared_ptr<const Dropped> dropped_;
};

}  // namespace shardtensor::internal
