#include "shardtensor/kernels/cpu/tile_copy.h"

#include <array>
#include <cstdlib>
#include <cstring>

#include "shardtensor/base/strided/transpose.h"
#include "shardtensor/base/util/avx2.h"

namespace shardtensor::internal::cpu {
namespace {

bool is_down_columns(const Tile::Operand& operand) {
  return operand.row_step != 0 && std::abs(operand.row_step) < std::abs(operand.step);
}

// The last piece of a row may overlap the one before it.
template <int64_t kPiece>
[[gnu::always_inline]] inline void copy_rows(const Tile& tile, int64_t row_bytes) {
  using Piece [[gnu::vector_size(kPiece), gnu::aligned(1), gnu::may_alias]] = char;
  const auto [rows, columns, to, from] = tile;
  for (int64_t row = 0; row < rows; ++row) {
    std::byte* out = to.data + row * to.row_step;
    const std::byte* in = from.data + row * from.row_step;
    const auto copy_piece = [&](int64_t byte) {
      *reinterpret_cast<Piece*>(out + byte) = *reinterpret_cast<const Piece*>(in + byte);
    };
#pragma GCC unroll 4
    for (int64_t byte = 0; byte < row_bytes - kPiece; byte += kPiece) copy_piece(byte);
    copy_piece(row_bytes - kPiece);
  }
}

template <size_t kItem>
[[gnu::always_inline]] inline void copy_items(const Tile& tile) {
  const auto [rows, columns, to, from] = tile;
  const bool is_to_dense = to.step == kItem;
  const int64_t row_bytes = columns * static_cast<int64_t>(kItem);
  if (is_to_dense && from.step == kItem && row_bytes >= 16) {
    row_bytes >= 32 ? copy_rows<32>(tile, row_bytes) : copy_rows<16>(tile, row_bytes);
  } else if (columns < 8 || is_down_columns(from) || is_down_columns(to)) {
    for (int64_t i = 0; i < columns; ++i) {
      for (int64_t row = 0; row < rows; ++row)
        std::memcpy(to.at<std::byte>(row, i), from.at<std::byte>(row, i), kItem);
    }
  } else if (is_to_dense && from.step == 0) {
    for (int64_t row = 0; row < rows; ++row) {
      std::array<std::byte, kItem> value;
      std::memcpy(value.data(), from.at<std::byte>(row), kItem);
      auto* out = to.at<std::byte>(row);
      for (int64_t i = 0; i < columns; ++i) std::memcpy(out + i * kItem, value.data(), kItem);
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i)
        std::memcpy(to.at<std::byte>(row, i), from.at<std::byte>(row, i), kItem);
    }
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void copy_any_items(int64_t item, const Tile& tile) {
  if (item == 4) return copy_items<4>(tile);
  if (item == 8) return copy_items<8>(tile);
  if (item == 1) return copy_items<1>(tile);
  item == 2 ? copy_items<2>(tile) : copy_items<16>(tile);
}

}  // namespace

void copy_tile(int64_t item, const Tile& tile) {
  const bool is_transposed = item == 4 && tile.from.row_step == item && tile.from.step != 0 &&
                             tile.columns >= 8 && can_transpose(tile);
  is_transposed ? transpose_words(tile, Stores::kCached) : copy_any_items(item, tile);
}

}  // namespace shardtensor::internal::cpu
