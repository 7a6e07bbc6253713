#include "shardtensor/base/strided/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>

#include "shardtensor/base/gpu/task_list.h"
#include "shardtensor/base/strided/transpose.h"
#include "shardtensor/base/strided/walk.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace shardtensor::internal {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kShortestStreamedRow = 8 * kCacheLine;

// An item is an element as plain bytes, which may alias anything and need no alignment.
template <size_t kBytes>
using Item = std::array<std::byte, kBytes>;

template <typename Fn>
void with_item_type(int64_t bytes, Fn fn) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  switch (bytes) {
    case 1:
      return fn(Item<1>());
    case 2:
      return fn(Item<2>());
    case 4:
      return fn(Item<4>());
    case 8:
      return fn(Item<8>());
    default:
      return fn(Item<16>());
  }
  // NOLINTEND(bugprone-branch-clone)
}

void copy_tile(const Tile& tile, int64_t item_bytes, Stores stores) {
  const int64_t row_bytes = tile.columns * item_bytes;
  const bool is_dense = tile.to.step == item_bytes && tile.from.step == item_bytes;
  if (!is_dense && item_bytes == 4 && can_transpose(tile)) {
    transpose_words(tile, stores);
  } else if (!is_dense) {
    with_item_type(item_bytes, [tile]<typename T>(T) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        for (int64_t i = 0; i < tile.columns; ++i)
          *tile.to.at<T>(row, i) = *tile.from.at<T>(row, i);
      }
    });
  } else if (stores == Stores::kStreaming && row_bytes >= kShortestStreamedRow) {
    for (int64_t row = 0; row < tile.rows; ++row)
      stream_bytes(tile.to.at<std::byte>(row), tile.from.at<std::byte>(row), row_bytes);
    finish_streaming();
  } else {
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.to.at<std::byte>(row), tile.from.at<std::byte>(row), row_bytes);
    }
  }
}

// Returns the size of the last-level cache that one core can use. The C library reports that of the
// whole socket.
int64_t last_cache_bytes() {
  int64_t kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
  return kibibytes << 10;
}

}  // namespace

Stores stores_for(int64_t bytes, OutputSource source) {
  constexpr int64_t kLeastStreamedBytes = 8 << 20;
  if (bytes < kLeastStreamedBytes) return Stores::kCached;
  if (source == OutputSource::kReceived) return Stores::kStreaming;
  static const int64_t kCacheBytes = last_cache_bytes();
  return bytes >= kCacheBytes ? Stores::kStreaming : Stores::kCached;
}

void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = 0;
#ifdef __SSE2__
  done = std::min<int64_t>(-reinterpret_cast<intptr_t>(to) & (kCacheLine - 1), bytes);
  if (done > 0) std::memcpy(to, from, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    for (int lane = 0; lane < 4; ++lane) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + lane,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + lane));
    }
  }
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

void copy(const Region& to, const Region& from, Stores stores) {
  if (!to.device.is_cpu()) {
    cuda::TaskList task_list;
    task_list.copy(to, from);
    return task_list.run();
  }
  const int64_t item_bytes = item_size(to.dtype);
  walk(
      to, from, [&](const Tile& tile) { copy_tile(tile, item_bytes, stores); },
      item_bytes == 4 ? can_transpose : nullptr);
}

void fill(const Region& to, const Scalar& value) {
  if (!to.device.is_cpu()) {
    cuda::TaskList task_list;
    task_list.fill(to, value);
    return task_list.run();
  }
  with_item_type(item_size(to.dtype), [&]<typename T>(T item) {
    std::memcpy(item.data(), value.data(), sizeof item);
    const bool is_zero = item == T();
    walk(to, to, [item, is_zero](const Tile& tile) {
      if (is_zero && tile.to.step == sizeof item) {
        for (int64_t row = 0; row < tile.rows; ++row)
          std::memset(tile.to.at<T>(row), 0, tile.columns * sizeof item);
        return;
      }
      for_each_pair<T, T>(tile, [item](T& element, const T& /*same*/) { element = item; });
    });
  });
}

}  // namespace shardtensor::internal
