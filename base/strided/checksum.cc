#include "shardtensor/base/strided/checksum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "shardtensor/base/gpu/memory.h"
#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {
namespace {

// A region with gaps is packed in chunks of this size, which stay in cache.
constexpr int64_t kChunkBytes = 256 << 10;

// Independent lanes keep the multiplier busy. Each step is invertible, so a change to one word
// always changes the result.
void add_bytes(Hash& hash, const std::byte* bytes, int64_t count) {
  using Lanes = std::array<uint64_t, 8>;
  constexpr int64_t kBlockBytes = sizeof(Lanes);
  Lanes lanes = {};
  const auto add_block = [&](const std::byte* block) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, block + lane * sizeof word, sizeof word);
      lanes[lane] = (std::rotl(lanes[lane], 29) ^ word) * 0x9e3779b97f4a7c15;
    }
  };
  for (; count >= kBlockBytes; count -= kBlockBytes, bytes += kBlockBytes) add_block(bytes);
  std::array<std::byte, kBlockBytes> last = {};
  std::copy_n(bytes, count, last.begin());
  add_block(last.data());
  for (const uint64_t lane : lanes) hash.add(lane);
}

}  // namespace

uint64_t checksum(const char* operation, const Region& region) {
  Hash hash = Hash().add(region.dtype).add_all(region.shape);
  const int64_t item = item_size(region.dtype);
  const int64_t numel = region.shape.numel();
  const bool is_packed = region.device.is_cpu() && region.is_compact();
  const Buffer packed(is_packed ? 0 : std::min(kChunkBytes, region.bytes()));
  for (int64_t first = 0; first < numel; first += kChunkBytes / item) {
    const int64_t count = std::min(kChunkBytes / item, numel - first);
    if (!is_packed) {
      std::byte* next = packed.data();
      for_each_box_in_range(region.shape, first, count, [&](const Box& box) {
        const Region part = compact_region(next, region.dtype, box.shape);
        region.device.is_cpu() ? copy(part, region.subregion(box))
                               : cuda::download(operation, part, region.subregion(box));
        next += part.bytes();
      });
    }
    add_bytes(hash, is_packed ? region.data + first * item : packed.data(), count * item);
  }
  return hash.value();
}

}  // namespace shardtensor::internal
