#include "shardtensor/kernels/cpu/tiling.h"

#include <algorithm>
#include <cstdlib>

namespace shardtensor::internal {
namespace {

constexpr int64_t kTransposeEdge = 32;
// This limit bounds the rounding error of a sum.
constexpr int64_t kLongestRow = 1 << 15;

// If some side runs along another loop than the innermost, makes that loop the second.
bool pair_transposed_loops(JointLoops& nest) {
  for (int side = 0; side < kMostSides; ++side) {
    int densest = 0;
    for (int loop = 1; loop < nest.count; ++loop) {
      const int64_t step = std::abs(nest.loops[loop].steps[side]);
      if (step != 0 && step < std::abs(nest.loops[densest].steps[side])) densest = loop;
    }
    if (densest == 0) continue;
    std::swap(nest.loops[1], nest.loops[densest]);
    return true;
  }
  return false;
}

}  // namespace

Tiling::Tiling(std::span<const Region> sides, int leader, bool needs_no_cast)
    : nest_(joint_loops(sides, leader)) {
  std::ranges::transform(sides, origins_.begin(), &Region::data);
  while (nest_.count < 2) nest_.loops[nest_.count++] = {1, {}};
  const int64_t widest = pair_transposed_loops(nest_)
                             ? std::max(kTransposeEdge, kElements / nest_.loops[1].extent)
                             : kElements;
  columns_ = std::min(nest_.loops[0].extent, widest);
  rows_ = std::min(nest_.loops[1].extent, kElements / columns_);
  if (needs_no_cast && nest_.loops[0].steps[leader] == item_size(sides[leader].dtype) &&
      columns_ == kElements) {
    columns_ = std::min(nest_.loops[0].extent, kLongestRow);
  }
  count_ = ceil_div(nest_.loops[0].extent, columns_) * ceil_div(nest_.loops[1].extent, rows_);
  for (int loop = 2; loop < nest_.count; ++loop) count_ *= nest_.loops[loop].extent;
}

Tiling::Piece Tiling::at(int64_t index) const {
  Piece piece = {rows_, columns_, {}};
  for (int side = 0; side < kMostSides; ++side) {
    piece.sides[side] = {origins_[side], nest_.loops[1].steps[side], nest_.loops[0].steps[side]};
  }
  for (int depth = 0; depth < nest_.count && index != 0; ++depth) {
    const JointLoop& loop = nest_.loops[depth];
    int64_t position = index;
    if (depth < 2) {
      int64_t& length = depth == 0 ? piece.columns : piece.rows;
      const int64_t tiles = ceil_div(loop.extent, length);
      position = index % tiles * length;
      index /= tiles;
      length = std::min(length, loop.extent - position);
    } else {
      position %= loop.extent;
      index /= loop.extent;
    }
    for (int side = 0; side < kMostSides; ++side)
      piece.sides[side].data += position * loop.steps[side];
  }
  return piece;
}

bool Stage::is_direct(const Tiling::Piece& piece, int side) const {
  return is_same_ && piece.sides[side].step == item_ &&
         (piece.rows == 1 || piece.sides[side].row_step == piece.columns * item_);
}

Tile::Side Stage::buffer_for(const Tiling::Piece& piece) {
  return {buffer_.data(), piece.columns * item_, item_};
}

const void* Stage::read(const Tiling::Piece& piece, int side) {
  const Tile::Side& source = piece.sides[side];
  if (is_direct(piece, side)) return source.data;
  if (held_ != source.data || held_rows_ != piece.rows || held_columns_ != piece.columns) {
    reader_({piece.rows, piece.columns, buffer_for(piece), source});
    held_ = source.data;
    held_rows_ = piece.rows;
    held_columns_ = piece.columns;
  }
  return buffer_.data();
}

void* Stage::target(const Tiling::Piece& piece, int side) {
  return is_direct(piece, side) ? piece.sides[side].data : buffer_.data();
}

void Stage::flush(const Tiling::Piece& piece, int side, const Converter& writer) {
  if (!is_direct(piece, side))
    writer({piece.rows, piece.columns, piece.sides[side], buffer_for(piece)});
}

}  // namespace shardtensor::internal
