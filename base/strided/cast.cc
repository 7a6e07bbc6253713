#include "shardtensor/base/strided/cast.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "shardtensor/base/gpu/task_list.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/base/strided/half_math.h"
#include "shardtensor/base/strided/half_rows.h"
#include "shardtensor/base/util/avx2.h"

namespace shardtensor::internal {
namespace {

template <typename To, typename From>
void convert_tile(const Tile& tile) {
  for_each_pair<To, From>(tile, [](To& to, const From& from) { to = converted<To>(from); });
}

// Short rows are not worth a call each.
template <typename To, typename From>
bool has_long_dense_rows(const Tile& tile) {
  return tile.to.step == sizeof(To) && tile.from.step == sizeof(From) && tile.columns >= 16;
}

template <typename Half>
void widen_tile(const Tile& tile) {
  if (!has_long_dense_rows<float, Half>(tile)) {
    return for_each_pair<float, Half>(
        tile, [](float& to, const Half& from) { to = half_to_float(from); });
  }
  for (int64_t row = 0; row < tile.rows; ++row)
    widen_row(dtype_of<Half>(), tile.to.at<float>(row), tile.from.at<Half>(row), tile.columns);
}

template <typename Half>
void narrow_tile(const Tile& tile) {
  if (!has_long_dense_rows<Half, float>(tile)) {
    return for_each_pair<Half, float>(
        tile, [](Half& to, const float& from) { to = float_to_half<Half>(from); });
  }
  for (int64_t row = 0; row < tile.rows; ++row)
    narrow_row(dtype_of<Half>(), tile.to.at<Half>(row), tile.from.at<float>(row), tile.columns);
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
  // A float holds every half exactly, so halves are converted by way of floats.
  if (is_half(from) && (is_half(to) || to == DType::kFloat32 || to == DType::kFloat64)) {
    first_ = from == DType::kFloat16 ? &widen_tile<Float16> : &widen_tile<BFloat16>;
    if (to != DType::kFloat32) second_ = Converter(to, DType::kFloat32).first_;
    wide_bytes_ = sizeof(float);
    return;
  }
  if (from == DType::kFloat32 && is_half(to)) {
    first_ = to == DType::kFloat16 ? &narrow_tile<Float16> : &narrow_tile<BFloat16>;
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
