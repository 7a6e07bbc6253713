#include "shardtensor/base/cast.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "shardtensor/base/copy.h"
#include "shardtensor/base/dispatch.h"
#include "shardtensor/base/walk.h"

namespace shardtensor::internal {
namespace {

// Every cast passes through the widest dtype of its source, which keeps the loops few.
template <typename T>
using Widest = std::conditional_t<
    kIsComplex<T>, std::complex<double>,
    std::conditional_t<
        !std::is_integral_v<T>, double,
        std::conditional_t<std::is_unsigned_v<T> && !std::is_same_v<T, bool>, uint64_t, int64_t>>>;

template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_same_v<To, bool>) {
    return value != From();
  } else if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return convert<To>(value.real());
  } else if constexpr (kIsComplex<To> && !kIsComplex<From>) {
    return To(convert<typename To::value_type>(value));
  } else if constexpr (kIsHalf<To>) {
    return To(static_cast<double>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <typename To, typename From>
void convert_tile(const Tile& tile) {
  for_each_pair<To, From>(tile, [](To& to, const From& from) { to = convert<To>(from); });
}

}  // namespace

void cast(const Region& to, const Region& from) {
  if (to.dtype == from.dtype) {
    copy(to, from);
    return;
  }
  const auto widen =
      dispatch(from.dtype, []<typename T>(T) { return &convert_tile<Widest<T>, T>; });
  const DType wide = widest(from.dtype);
  if (to.dtype == wide) {
    walk(to, from, widen);
    return;
  }
  const auto narrow = dispatch(from.dtype, [&]<typename From>(From) {
    return dispatch(to.dtype, []<typename To>(To) { return &convert_tile<To, Widest<From>>; });
  });

  constexpr int64_t kBlock = 256;
  alignas(16) std::array<std::byte, kBlock * 16> block;
  const Tile::Side between = {block.data(), 0, item_size(wide)};
  walk(to, from, [&](const Tile& tile) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t first = 0; first < tile.columns; first += kBlock) {
        const int64_t count = std::min(kBlock, tile.columns - first);
        widen({1, count, between, {tile.from.at<std::byte>(row, first), 0, tile.from.step}});
        narrow({1, count, {tile.to.at<std::byte>(row, first), 0, tile.to.step}, between});
      }
    }
  });
}

}  // namespace shardtensor::internal
