#include "shardtensor/core/pointer_writes.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

bool has_same_bits(const Tensor& tensor, const Tensor& copy) {
  return copy.numel() == 0 ||
         std::memcmp(contiguous(tensor).raw_data(), copy.raw_data(), copy.storage_bytes()) == 0;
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
