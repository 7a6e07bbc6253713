#include "shardtensor/base/strided/walk.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <utility>

#include "shardtensor/base/strided/loop_nest.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kTransposeEdge = 32;

// Recognises one or two dimensions with dense rows. This is the commonest case, and sorting its
// loops would cost more than a small copy.
std::optional<Tile> dense_rows(const Region& to, const Region& from) {
  const int dims = to.shape.size();
  if (dims == 0 || dims > 2) return std::nullopt;
  const int64_t columns = to.shape[dims - 1];
  const int64_t to_step = to.strides[dims - 1];
  const int64_t from_step = from.strides[dims - 1];
  if (columns == 1 || to_step != item_size(to.dtype) || from_step != item_size(from.dtype))
    return std::nullopt;
  if (dims == 1 || (to.strides[0] == columns * to_step && from.strides[0] == columns * from_step))
    return Tile{1, to.shape.numel(), {to.data, 0, to_step}, {from.data, 0, from_step}};
  if (std::abs(to.strides[0]) < to_step || std::abs(from.strides[0]) < from_step)
    return std::nullopt;
  return Tile{to.shape[0],
              columns,
              {to.data, to.strides[0], to_step},
              {from.data, from.strides[0], from_step}};
}

void cut_into_squares(const Tile& tile, absl::FunctionRef<void(const Tile&)> fn) {
  Tile square = tile;
  for (int64_t row = 0; row < tile.rows; row += kTransposeEdge) {
    for (int64_t column = 0; column < tile.columns; column += kTransposeEdge) {
      square.rows = std::min(kTransposeEdge, tile.rows - row);
      square.columns = std::min(kTransposeEdge, tile.columns - column);
      square.to.data = tile.to.at<std::byte>(row, column);
      square.from.data = tile.from.at<std::byte>(row, column);
      fn(square);
    }
  }
}

}  // namespace

void walk(const Region& to, const Region& from, absl::FunctionRef<void(const Tile&)> fn,
          bool (*takes_whole)(const Tile&)) {
  if (to.shape.numel() == 0) return;
  if (const std::optional<Tile> rows = dense_rows(to, from)) return fn(*rows);
  LoopNest<2> nest = loop_nest(to, from);
  while (nest.count < 2) nest.loops[nest.count++] = {1, {}};
  const bool is_transposed = pair_transposed_loops(nest);
  const auto& loops = nest.loops;
  Tile tile = {loops[1].extent,
               loops[0].extent,
               {to.data, loops[1].to_step(), loops[0].to_step()},
               {from.data, loops[1].from_step(), loops[0].from_step()}};

  const bool cuts = is_transposed && (takes_whole == nullptr || !takes_whole(tile));

  std::array<int64_t, kMaxDims> index = {};
  while (true) {
    cuts ? cut_into_squares(tile, fn) : fn(tile);
    int i = 2;
    for (; i < nest.count && index[i] + 1 == loops[i].extent; ++i) {
      tile.to.data -= index[i] * loops[i].to_step();
      tile.from.data -= index[i] * loops[i].from_step();
      index[i] = 0;
    }
    if (i == nest.count) return;
    ++index[i];
    tile.to.data += loops[i].to_step();
    tile.from.data += loops[i].from_step();
  }
}

}  // namespace shardtensor::internal
