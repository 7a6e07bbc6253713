#include "shardtensor/kernels/cpu/tiling.h"

#include <algorithm>
#include <cstdlib>

namespace shardtensor::internal {
namespace {

constexpr int64_t kTransposeEdge = 32;
// This limit bounds the rounding error of a sum.
constexpr int64_t kLargestTile = 1 << 15;
constexpr int64_t kLeastLongRow = 16;

}  // namespace

Tiling::Tiling(std::span<const Region> operands, int leader) : nest_(loop_nest(operands, leader)) {
  std::ranges::transform(operands, origins_.begin(), &Region::data);
  while (nest_.count < 2) nest_.loops[nest_.count++] = {1, {}};
  const int64_t widest = pair_transposed_loops(nest_)
                             ? std::max(kTransposeEdge, kElements / nest_.loops[1].extent)
                             : kElements;
  set_tiles(widest, kElements);
}

bool Tiling::has_long_rows() const { return columns_ >= kLeastLongRow; }

void Tiling::enlarge() { set_tiles(kLargestTile, kLargestTile); }

void Tiling::set_tiles(int64_t most_columns, int64_t most_elements) {
  columns_ = std::min(nest_.loops[0].extent, most_columns);
  rows_ = std::min(nest_.loops[1].extent, most_elements / columns_);
  count_ = ceil_div(nest_.loops[0].extent, columns_) * ceil_div(nest_.loops[1].extent, rows_);
  for (int loop = 2; loop < nest_.count; ++loop) count_ *= nest_.loops[loop].extent;
}

Tiling::JointTile Tiling::at(int64_t index) const {
  JointTile tile = {rows_, columns_, {}};
  for (int operand = 0; operand < kMaxLoopOperands; ++operand) {
    tile.operands[operand] = {origins_[operand], nest_.loops[1].steps[operand],
                              nest_.loops[0].steps[operand]};
  }
  for (int depth = 0; depth < nest_.count && index != 0; ++depth) {
    const Loop<>& loop = nest_.loops[depth];
    int64_t position = index;
    if (depth < 2) {
      int64_t& length = depth == 0 ? tile.columns : tile.rows;
      const int64_t tiles = ceil_div(loop.extent, length);
      position = index % tiles * length;
      index /= tiles;
      length = std::min(length, loop.extent - position);
    } else {
      position %= loop.extent;
      index /= loop.extent;
    }
    for (int operand = 0; operand < kMaxLoopOperands; ++operand)
      tile.operands[operand].data += position * loop.steps[operand];
  }
  return tile;
}

bool StagingBuffer::is_direct(const Tiling::JointTile& tile, int operand) const {
  return is_same_ && tile.operands[operand].step == item_ &&
         (tile.rows == 1 || tile.operands[operand].row_step == tile.columns * item_);
}

Tile::Operand StagingBuffer::buffer_for(const Tiling::JointTile& tile) {
  return {buffer_.data(), tile.columns * item_, item_};
}

const void* StagingBuffer::read(const Tiling::JointTile& tile, int operand) {
  const Tile::Operand& source = tile.operands[operand];
  if (is_direct(tile, operand)) return source.data;
  if (held_ != source.data || held_rows_ != tile.rows || held_columns_ != tile.columns) {
    reader_({tile.rows, tile.columns, buffer_for(tile), source});
    held_ = source.data;
    held_rows_ = tile.rows;
    held_columns_ = tile.columns;
  }
  return buffer_.data();
}

void* StagingBuffer::target(const Tiling::JointTile& tile, int operand) {
  return is_direct(tile, operand) ? tile.operands[operand].data : buffer_.data();
}

void StagingBuffer::flush(const Tiling::JointTile& tile, int operand, const Converter& writer) {
  if (!is_direct(tile, operand))
    writer({tile.rows, tile.columns, tile.operands[operand], buffer_for(tile)});
}

}  // namespace shardtensor::internal
