#include "shardtensor/base/strided/cast.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "shardtensor/base/gpu/task_list.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/base/util/avx2.h"

namespace shardtensor::internal {
namespace {

template <typename To, typename From>
void convert_tile(const Tile& tile) {
  for_each_pair<To, From>(tile, [](To& to, const From& from) { to = converted<To>(from); });
}

// Halves are summed and computed as floats, so conversions between the two are frequent. The
// functions below give the same bits as `converted`, but have no branches, and so are vectorised.

uint32_t select_bits(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// This is the difference between the exponent biases of float and Float16, placed in a float's
// bits.
constexpr int32_t kBiasGap = (127 - 15) << 23;

void convert(float& to, const BFloat16& from) { to = from; }

void convert(float& to, const Float16& from) {
  const int32_t magnitude = from.bits & 0x7fff;
  const uint32_t normal =
      (magnitude << 13) + kBiasGap + select_bits(magnitude >= 0x7c00, kBiasGap, 0);
  const auto subnormal = with_bits_of<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  to = with_bits_of<float>((from.bits & 0x8000U) << 16 |
                           select_bits(magnitude < 0x400, subnormal, normal));
}

void convert(BFloat16& to, const float& from) {
  const auto bits = with_bits_of<uint32_t>(from);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  const uint32_t nan = (bits & 0x80000000) | 0x7fc00000;
  to.bits = static_cast<uint16_t>(select_bits(std::isnan(from), nan, rounded) >> 16);
}

void convert(Float16& to, const float& from) {
  const float size = std::abs(from);
  const auto bits = with_bits_of<uint32_t>(size);
  const uint32_t normal = (bits - kBiasGap + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats from 0.5 to 1 are as far apart as subnormal halves are, so the addition rounds.
  const uint32_t subnormal = with_bits_of<uint32_t>(size + 0.5F) - with_bits_of<uint32_t>(0.5F);
  const uint32_t magnitude =
      select_bits(size < 0x1p16F, select_bits(size < 0x1p-14F, subnormal, normal),
                  select_bits(std::isnan(from), 0x7e00, 0x7c00));
  to.bits = static_cast<uint16_t>((with_bits_of<uint32_t>(from) >> 16 & 0x8000) | magnitude);
}

template <typename To, typename From>
SHARDTENSOR_ALSO_IN_AVX2 void convert_half_tile(const Tile& tile) {
  for_each_pair<To, From>(tile, [](To& to, const From& from) { convert(to, from); });
}

template <typename To, typename From>
SHARDTENSOR_ALSO_IN_AVX2 void convert_integer_tile(const Tile& tile) {
  for_each_pair<To, From>(tile, [](To& to, const From& from) { to = static_cast<To>(from); });
}

// A real factor of a complex number is converted first, which is frequent in spectral codes.
template <typename T>
SHARDTENSOR_ALSO_IN_AVX2 void convert_to_complex_tile(const Tile& tile) {
  for_each_pair<Complex<T>, T>(tile, [](Complex<T>& to, const T& from) { to = {from, 0}; });
}

// Narrow integers are computed as int32, so these conversions are frequent too. This returns null
// for other pairs.
template <typename... Narrow>
auto integer_converter(DType to, DType from) {
  void (*converter)(const Tile&) = nullptr;
  const auto consider = [&]<typename T>(T) {
    if (to == DType::kInt32 && from == dtype_of<T>()) converter = &convert_integer_tile<int32_t, T>;
    if (from == DType::kInt32 && to == dtype_of<T>()) converter = &convert_integer_tile<T, int32_t>;
  };
  (consider(Narrow()), ...);
  return converter;
}

// Copies a tile within one dtype. A value that is broadcast along a row is stored in vectors too.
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
  // A bool is a byte that is 0 or 1, and the compiler vectorises loads of bytes only.
  if (from == DType::kBool && to != from) from = DType::kInt8;
  if (to == from) {
    first_ = dispatch_element(to, []<typename T>(T) { return &repeat_tile<T>; });
    return;
  }
  first_ = integer_converter<int8_t, uint8_t, int16_t, uint16_t>(to, from);
  if (first_ != nullptr) return;
  if (is_complex(to) && from == real_dtype(to)) {
    first_ = from == DType::kFloat32 ? &convert_to_complex_tile<float>
                                     : &convert_to_complex_tile<double>;
    return;
  }
  if (to == DType::kFloat32 && is_half(from)) {
    first_ = from == DType::kFloat16 ? &convert_half_tile<float, Float16>
                                     : &convert_half_tile<float, BFloat16>;
    return;
  }
  if (from == DType::kFloat32 && is_half(to)) {
    first_ = to == DType::kFloat16 ? &convert_half_tile<Float16, float>
                                   : &convert_half_tile<BFloat16, float>;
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
  const Tile::Operand between = {block.data(), 0, wide_bytes_};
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
  cuda::TaskList task_list;
  task_list.cast(to, from);
  task_list.run();
}

}  // namespace shardtensor::internal
