#pragma once

#include <list>
#include <mutex>

#include "shardtensor/io/data/fields.h"

namespace shardtensor::internal {

/// Keeps *blocks* of consecutive samples, for stacks whose chunks span several samples. Without
/// it, each sample would decode those chunks again. Several threads may use it.
class SampleBlockCache {
 public:
  static constexpr int64_t kMaxBytes = 256 << 20;

  /// Reads `box` of `stack`, which is one sample long along `dim`. `key` identifies the stack, and
  /// a block of it may have up to `block_bytes`.
  void read(const StoreNode& stack, const std::string& key, int dim, int64_t block_bytes,
            const Box& box, const Region& to);
  void clear();

 private:
  struct Block {
    std::string key;
    Box box;
    int64_t charged_bytes;
    std::mutex mutex = {};
    Tensor values = {};
  };

  // Returns the block if it has been asked for lately. Otherwise it notes it, and returns null.
  std::shared_ptr<Block> find_or_note(const std::string& key, const Box& box, int64_t bytes);

  std::mutex mutex_;
  // The block that was used last comes first.
  std::list<std::shared_ptr<Block>> blocks_;
  int64_t charged_bytes_ = 0;
};

}  // namespace shardtensor::internal
