#include "shardtensor/base/strided/transpose.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#define SHARDTENSOR_AVX2 __attribute__((target("avx2")))
#endif

namespace shardtensor::internal {
namespace {

constexpr int64_t kWord = 4;
constexpr int64_t kEdge = 8;

void copy_singly(const Tile& tile, int64_t first_row, int64_t rows, int64_t first_column) {
  for (int64_t row = first_row; row < rows; ++row) {
    for (int64_t column = first_column; column < tile.columns; ++column)
      std::memcpy(tile.to.at<std::byte>(row, column), tile.from.at<std::byte>(row, column), kWord);
  }
}

#ifdef __x86_64__
struct Square {
  SHARDTENSOR_AVX2 Square(const Tile::Operand& from, int64_t row, int64_t column) {
    for (int half = 0; half < kEdge; half += 4) {
      __m256 lines[4];
      for (int line = 0; line < 4; ++line) {
        lines[line] = _mm256_loadu2_m128(from.at<float>(row + half, column + line + 4),
                                         from.at<float>(row + half, column + line));
      }
      const __m256 pairs[4] = {
          _mm256_unpacklo_ps(lines[0], lines[1]), _mm256_unpacklo_ps(lines[2], lines[3]),
          _mm256_unpackhi_ps(lines[0], lines[1]), _mm256_unpackhi_ps(lines[2], lines[3])};
      for (int pair = 0; pair < 4; pair += 2) {
        rows[half + pair] = _mm256_shuffle_ps(pairs[pair], pairs[pair + 1], 0x44);
        rows[half + pair + 1] = _mm256_shuffle_ps(pairs[pair], pairs[pair + 1], 0xee);
      }
    }
  }

  __m256 rows[kEdge];
};

SHARDTENSOR_AVX2 void copy_square(const Tile& tile, int64_t row, int64_t column) {
  const Square square(tile.from, row, column);
  for (int line = 0; line < kEdge; ++line)
    _mm256_storeu_ps(tile.to.at<float>(row + line, column), square.rows[line]);
}

// Streams two squares side by side, since together they fill whole cache lines.
SHARDTENSOR_AVX2 void stream_squares(const Tile& tile, int64_t row, int64_t column) {
  const Square left(tile.from, row, column);
  const Square right(tile.from, row, column + kEdge);
  for (int line = 0; line < kEdge; ++line) {
    _mm256_stream_ps(tile.to.at<float>(row + line, column), left.rows[line]);
    _mm256_stream_ps(tile.to.at<float>(row + line, column + kEdge), right.rows[line]);
  }
}

// The loops follow a few lines at a time of the operand whose lines lie further apart. More lines
// would compete for the same cache sets.
SHARDTENSOR_AVX2 __attribute__((flatten)) void copy_squares(const Tile tile, Stores stores) {
  if (std::abs(tile.from.step) > std::abs(tile.to.row_step)) {
    for (int64_t first = 0; first < tile.columns; first += 2 * kEdge) {
      for (int64_t top = 0; top < tile.rows; top += 2 * kEdge) {
        for (int64_t column = first; column < std::min(first + 2 * kEdge, tile.columns);
             column += kEdge) {
          copy_square(tile, top, column);
          if (top + kEdge < tile.rows) copy_square(tile, top + kEdge, column);
        }
      }
    }
    return;
  }
  const bool streams = stores == Stores::kStreaming &&
                       (reinterpret_cast<intptr_t>(tile.to.data) | tile.to.row_step) % 64 == 0;
  for (int64_t row = 0; row < tile.rows; row += kEdge) {
    int64_t column = 0;
    for (; streams && column + 2 * kEdge <= tile.columns; column += 2 * kEdge)
      stream_squares(tile, row, column);
    for (; column < tile.columns; column += kEdge) copy_square(tile, row, column);
  }
  if (streams) _mm_sfence();
}

bool has_squares() { return __builtin_cpu_supports("avx2"); }
#else
void copy_squares(const Tile& /*tile*/, Stores /*stores*/) {}
bool has_squares() { return false; }
#endif

}  // namespace

bool can_transpose(const Tile& tile) {
  return tile.to.step == kWord && tile.from.row_step == kWord &&
         std::min(tile.rows, tile.columns) >= kEdge && has_squares();
}

void transpose_words(const Tile& tile, Stores stores) {
  const Tile whole = {tile.rows / kEdge * kEdge, tile.columns / kEdge * kEdge, tile.to, tile.from};
  copy_squares(whole, stores);
  copy_singly(tile, 0, whole.rows, whole.columns);
  copy_singly(tile, whole.rows, tile.rows, 0);
}

}  // namespace shardtensor::internal
