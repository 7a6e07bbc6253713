#include "shardtensor/core/pointer_writes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

Tensor snapshot_of(const Tensor& tensor, uint64_t generation) {
  struct Snapshot {
    std::weak_ptr<const Storage> source;
    uint64_t version = 0;
    std::weak_ptr<const Storage> copy;
    uint64_t generation = 0;
  };
  constexpr size_t kMostRemembered = 64;
  thread_local LruCache<HashKey, Snapshot> snapshots(kMostRemembered);
  const uint64_t version = tensor.storage().version();
  const Hash key = Hash()
                       .add(reinterpret_cast<uintptr_t>(tensor.raw_data()))
                       .add(tensor.dtype())
                       .add_all(tensor.shape())
                       .add_all(tensor.strides());
  Snapshot& known = snapshots.get({key.value()}, [] { return Snapshot(); });
  const auto earlier = std::const_pointer_cast<Storage>(known.copy.lock());
  const bool is_same_generation =
      std::exchange(known.generation, generation) == generation && generation != 0;
  if (earlier != nullptr && !known.source.expired() && known.version == version &&
      (earlier->bytes() == 0 || is_same_generation ||
       std::memcmp(contiguous(tensor).raw_data(), earlier->data(), earlier->bytes()) == 0))
    return Tensor::filling(earlier, tensor.dtype(), tensor.shape());
  // A copy from the pool frees its memory even while a weak reference is left.
  const auto made = std::make_shared<Storage>(tensor.numel() * item_size(tensor.dtype()));
  const Tensor copy = Tensor::filling(made, tensor.dtype(), tensor.shape());
  internal::copy(copy.region(), tensor.region());
  known = {tensor.shared_storage(), version, made, generation};
  return copy;
}

uint64_t hash_elements(const Tensor& tensor, bool takes_all) {
  constexpr int64_t kMostSampled = 256;
  const Region region = tensor.region();
  if (takes_all) return checksum("compile", region);
  const int64_t count = std::min(tensor.numel(), kMostSampled);
  const int64_t item = item_size(tensor.dtype());
  uint64_t sum = 0;
  for (int64_t sample = 0; sample < count; ++sample) {
    int64_t position = sample == count - 1 ? tensor.numel() - 1 : sample * (tensor.numel() / count);
    const std::byte* element = region.data;
    for (int dim = tensor.ndim() - 1; dim > 0; position /= tensor.shape()[dim--])
      element += position % tensor.shape()[dim] * region.strides[dim];
    if (tensor.ndim() > 0) element += position * region.strides[0];
    std::array<uint64_t, 2> words = {};
    std::memcpy(words.data(), element, item);
    sum += Hash().add(sample).add(words[0] + 3 * words[1]).value();
  }
  return sum;
}

}  // namespace shardtensor::internal
