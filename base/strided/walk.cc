#include "shardtensor/base/strided/walk.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <utility>

namespace shardtensor::internal {
namespace {

constexpr int64_t kTransposeEdge = 32;

// If the source runs along another loop than the target, makes that loop the second.
bool pair_transposed_loops(Nest& nest) {
  int densest = 0;
  for (int i = 1; i < nest.count; ++i) {
    const int64_t step = std::abs(nest.loops[i].from_step);
    if (step != 0 && step < std::abs(nest.loops[densest].from_step)) densest = i;
  }
  if (densest != 0) std::swap(nest.loops[1], nest.loops[densest]);
  return densest != 0;
}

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

Nest nest_of(const Region& to, const Region& from) {
  Nest nest;
  auto& loops = nest.loops;
  int count = 0;
  for (int dim = to.shape.size() - 1; dim >= 0; --dim) {
    if (to.shape[dim] == 1) continue;
    int slot = count++;
    for (; slot > 0 && std::abs(loops[slot - 1].to_step) > std::abs(to.strides[dim]); --slot) {
      loops[slot] = loops[slot - 1];
    }
    loops[slot] = {to.shape[dim], to.strides[dim], from.strides[dim]};
  }
  nest.count = std::min(count, 1);
  for (int i = 1; i < count; ++i) {
    Loop& inner = loops[nest.count - 1];
    if (loops[i].to_step == inner.extent * inner.to_step &&
        loops[i].from_step == inner.extent * inner.from_step) {
      inner.extent *= loops[i].extent;
    } else {
      loops[nest.count++] = loops[i];
    }
  }
  return nest;
}

void walk(const Region& to, const Region& from, absl::FunctionRef<void(const Tile&)> fn,
          bool (*takes_whole)(const Tile&)) {
  if (to.shape.numel() == 0) return;
  if (const std::optional<Tile> rows = dense_rows(to, from)) return fn(*rows);
  Nest nest = nest_of(to, from);
  while (nest.count < 2) nest.loops[nest.count++] = {1, 0, 0};
  const bool is_transposed = pair_transposed_loops(nest);
  const auto& loops = nest.loops;
  Tile tile = {loops[1].extent,
               loops[0].extent,
               {to.data, loops[1].to_step, loops[0].to_step},
               {from.data, loops[1].from_step, loops[0].from_step}};

  const bool cuts = is_transposed && (takes_whole == nullptr || !takes_whole(tile));

  std::array<int64_t, kMaxDims> index = {};
  while (true) {
    cuts ? cut_into_squares(tile, fn) : fn(tile);
    int i = 2;
    for (; i < nest.count && index[i] + 1 == loops[i].extent; ++i) {
      tile.to.data -= index[i] * loops[i].to_step;
      tile.from.data -= index[i] * loops[i].from_step;
      index[i] = 0;
    }
    if (i == nest.count) return;
    ++index[i];
    tile.to.data += loops[i].to_step;
    tile.from.data += loops[i].from_step;
  }
}

}  // namespace shardtensor::internal
