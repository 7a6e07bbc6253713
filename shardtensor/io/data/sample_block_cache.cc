#include "shardtensor/io/data/sample_block_cache.h"

#include <algorithm>

#include "shardtensor/base/strided/copy.h"

namespace shardtensor::internal {
namespace {

// Widens `box` along `dim` to the block that holds it. Blocks divide each chunk evenly.
Box block_of_samples(const StoredEntry& stack, int dim, Box box, int64_t most_samples) {
  const int64_t chunk = stack.smallest_chunks()[dim];
  const int64_t length = ceil_div(chunk, ceil_div(chunk, std::max<int64_t>(most_samples, 1)));
  const int64_t within = box.offset[dim] % chunk / length * length;
  box.offset[dim] = box.offset[dim] / chunk * chunk + within;
  box.shape[dim] = std::min({length, chunk - within, stack.shape[dim] - box.offset[dim]});
  return box;
}

}  // namespace

void SampleBlockCache::read(const StoreNode& stack, const std::string& key, int dim,
                            int64_t block_bytes, const Box& box, const Region& to) {
  const Box wide = block_of_samples(stack.entry(), dim, box, block_bytes / to.bytes());
  // A block is read only when it is asked for again. So a shuffled epoch over more than the cache
  // holds does not fill blocks that are dropped unused.
  const std::shared_ptr<Block> block =
      wide.shape[dim] > 1 ? find_or_note(key, wide, wide.shape[dim] * to.bytes()) : nullptr;
  if (block == nullptr) return stack.read(box, to);
  const std::lock_guard lock(block->mutex);
  if (!block->values.defined()) {
    const Tensor values = Tensor::empty(wide.shape, to.dtype);
    stack.read(wide, values.region());
    block->values = values;
  }
  copy(to, block->values.region().subregion(relative_to(box, wide.offset)));
}

std::shared_ptr<SampleBlockCache::Block> SampleBlockCache::find_or_note(const std::string& key,
                                                                        const Box& box,
                                                                        int64_t bytes) {
  // This keeps the list short enough to search.
  constexpr int64_t kLeastChargedBytes = 256 << 10;
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(
      blocks_, [&](const auto& block) { return block->key == key && block->box == box; });
  if (found != blocks_.end()) {
    blocks_.splice(blocks_.begin(), blocks_, found);
    return blocks_.front();
  }
  blocks_.emplace_front(new Block{key, box, std::max(bytes, kLeastChargedBytes)});
  charged_bytes_ += blocks_.front()->charged_bytes;
  // A block that a thread is using stays. At worst the new one, which comes last, is dropped.
  for (auto place = blocks_.end(); charged_bytes_ > kMaxBytes;) {
    if ((--place)->use_count() > 1) continue;
    charged_bytes_ -= (*place)->charged_bytes;
    place = blocks_.erase(place);
  }
  return nullptr;
}

void SampleBlockCache::clear() {
  const std::lock_guard lock(mutex_);
  blocks_.clear();
  charged_bytes_ = 0;
}

}  // namespace shardtensor::internal
