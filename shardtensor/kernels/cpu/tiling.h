#pragma once

#include <array>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/portable/loops.h"

namespace shardtensor::internal {

/// Cuts the two innermost loops over some regions into tiles that fit a `Stage`.
class Tiling {
 public:
  static constexpr int64_t kElements = 1024;

  struct Piece {
    int64_t rows;
    int64_t columns;
    std::array<Tile::Side, kMostSides> sides;
  };

  /// The regions are not empty. Tiles follow the memory of `sides[leader]`. If that alone is to be
  /// staged, and `needs_no_cast`, they are as long as its dense rows allow.
  Tiling(std::span<const Region> sides, int leader, bool needs_no_cast = false);

  int64_t count() const { return count_; }
  Piece at(int64_t index) const;

 private:
  JointLoops nest_;
  std::array<std::byte*, kMostSides> origins_ = {};
  int64_t rows_;
  int64_t columns_;
  int64_t count_;
};

/// Presents one side of each tile as a dense array of the dtype that a loop works in.
class Stage {
 public:
  Stage(DType working, DType stored)
      : reader_(working, stored), item_(item_size(working)), is_same_(working == stored) {}

  const void* read(const Tiling::Piece& piece, int side);

  /// Where a loop writes. Unless that is the side itself, `flush` has to follow.
  void* target(const Tiling::Piece& piece, int side);
  void flush(const Tiling::Piece& piece, int side, const Converter& writer);

 private:
  bool is_direct(const Tiling::Piece& piece, int side) const;
  Tile::Side buffer_for(const Tiling::Piece& piece);

  alignas(64) std::array<std::byte, Tiling::kElements * 16> buffer_;
  Converter reader_;
  int64_t item_;
  bool is_same_;
  // What the buffer holds. A broadcast operand is the same for tile after tile.
  const std::byte* held_ = nullptr;
  int64_t held_rows_ = 0;
  int64_t held_columns_ = 0;
};

}  // namespace shardtensor::internal
