#pragma once

#include <absl/functional/function_ref.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// A tile is two dimensions of a pair of regions, which a typed inner loop runs over. Steps are in
/// bytes.
struct Tile {
  struct Operand {
    std::byte* data;
    int64_t row_step;
    int64_t step;

    template <typename T>
    T* at(int64_t row, int64_t column = 0) const {
      return reinterpret_cast<T*>(data + row * row_step + column * step);
    }
  };

  int64_t rows;
  int64_t columns;
  Operand to;
  Operand from;
};

/// Covers two regions of one shape with tiles, in the order that suits the memory of `to`.
/// Dimensions merge where both regions allow it. A transposition is cut into cache-sized tiles,
/// unless `takes_whole` is given and returns true.
void walk(const Region& to, const Region& from, absl::FunctionRef<void(const Tile&)> fn,
          bool (*takes_whole)(const Tile&) = nullptr);

/// Calls `fn(to_element, from_element)` throughout a tile, vectorised where rows are dense.
template <typename To, typename From, typename Fn>
inline void for_each_pair(const Tile tile, Fn fn) {
  const bool is_dense = tile.to.step == sizeof(To) && tile.from.step == sizeof(From);
  for (int64_t row = 0; row < tile.rows; ++row) {
    if (is_dense) {
      To* __restrict to = tile.to.at<To>(row);
      const From* __restrict from = tile.from.at<From>(row);
      for (int64_t i = 0; i < tile.columns; ++i) fn(to[i], from[i]);
    } else {
      for (int64_t i = 0; i < tile.columns; ++i) {
        fn(*tile.to.at<To>(row, i), *tile.from.at<From>(row, i));
      }
    }
  }
}

}  // namespace shardtensor::internal
