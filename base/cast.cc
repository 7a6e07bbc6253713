#include "shardtensor/base/cast.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "shardtensor/base/copy.h"
#include "shardtensor/base/cuda/launch.h"
#include "shardtensor/base/element_math.h"

namespace shardtensor::internal {
namespace {

template <typename To, typename From>
void convert_tile(const Tile& tile) {
  for_each_pair<To, From>(tile, [](To& to, const From& from) { to = converted<To>(from); });
}

// A value that is broadcast along a row is stored in vectors too.
template <typename T>
void repeat_tile(const Tile& tile) {
  if (tile.from.step == sizeof(T) && tile.to.step == sizeof(T) && tile.columns * sizeof(T) >= 256) {
    for (int64_t row = 0; row < tile.rows; ++row)
      std::memmove(tile.to.at<T>(row), tile.from.at<T>(row), tile.columns * sizeof(T));
    return;
  }
  if (tile.from.step != 0 || tile.to.step != sizeof(T)) return convert_tile<T, T>(tile);
  for (int64_t row = 0; row < tile.rows; ++row)
    std::fill_n(tile.to.at<T>(row), tile.columns, T(*tile.from.at<T>(row)));
}

}  // namespace

Converter::Converter(DType to, DType from) : wide_bytes_(item_size(widest(from))) {
  if (to == from) {
    first_ = dispatch_element(to, []<typename T>(T) { return &repeat_tile<T>; });
    return;
  }
  first_ = dispatch_element(from, []<typename T>(T) { return &convert_tile<Widest<T>, T>; });
  if (to == widest(from)) return;
  second_ = dispatch_element(from, [&]<typename From>(From) {
    return dispatch_element(to, []<typename To>(To) { return &convert_tile<To, Widest<From>>; });
  });
  if (from == widest(from)) first_ = std::exchange(second_, nullptr);
}

void Converter::operator()(const Tile& tile) const {
  if (second_ == nullptr) return first_(tile);
  constexpr int64_t kBlock = 256;
  alignas(16) std::array<std::byte, kBlock * 16> block;
  const Tile::Side between = {block.data(), 0, wide_bytes_};
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t first = 0; first < tile.columns; first += kBlock) {
      const int64_t count = std::min(kBlock, tile.columns - first);
      first_({1, count, between, {tile.from.at<std::byte>(row, first), 0, tile.from.step}});
      second_({1, count, {tile.to.at<std::byte>(row, first), 0, tile.to.step}, between});
    }
  }
}

void cast(const Region& to, const Region& from) {
  if (to.dtype == from.dtype) return copy(to, from);
  if (to.device.is_cpu()) return walk(to, from, Converter(to.dtype, from.dtype));
  cuda::Launch launch;
  launch.cast(to, from);
  launch.run();
}

}  // namespace shardtensor::internal
