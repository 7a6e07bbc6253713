#pragma once

#include <array>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/loop_nest.h"

namespace shardtensor::internal {

/// A tiling cuts the two innermost loops over some regions into tiles that fit a `StagingBuffer`.
class Tiling {
 public:
  static constexpr int64_t kElements = 1024;

  struct JointTile {
    int64_t rows;
    int64_t columns;
    std::array<Tile::Operand, kMaxLoopOperands> operands;
  };

  /// The regions must not be empty. Tiles follow the memory of `operands[leader]`.
  Tiling(std::span<const Region> operands, int leader);

  /// Returns the bytes between the elements in a row of an operand.
  int64_t step_of(int operand) const { return nest_.loops[0].steps[operand]; }
  /// Returns whether a call of a dense loop for each row costs less than a copy of the rows.
  bool has_long_rows() const;
  /// Makes the tiles larger than a `StagingBuffer`, for operands that need none.
  void enlarge();

  int64_t count() const { return count_; }
  JointTile at(int64_t index) const;

 private:
  void set_tiles(int64_t most_columns, int64_t most_elements);

  LoopNest<> nest_;
  std::array<std::byte*, kMaxLoopOperands> origins_ = {};
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t count_ = 0;
};

/// A staging buffer presents one operand of each tile as a dense array of a loop's working dtype.
class StagingBuffer {
 public:
  StagingBuffer(DType working, DType stored)
      : reader_(working, stored), item_(item_size(working)), is_same_(working == stored) {}

  const void* read(const Tiling::JointTile& tile, int operand);

  /// Returns where a loop should write. Unless that is the operand itself, `flush` has to follow.
  void* target(const Tiling::JointTile& tile, int operand);
  void flush(const Tiling::JointTile& tile, int operand, const Converter& writer);

 private:
  bool is_direct(const Tiling::JointTile& tile, int operand) const;
  Tile::Operand buffer_for(const Tiling::JointTile& tile);

  alignas(64) std::array<std::byte, Tiling::kElements * 16> buffer_;
  Converter reader_;
  int64_t item_;
  bool is_same_;
  // These members say what the buffer holds, since a broadcast operand is the same for tile after
  // tile.
  const std::byte* held_ = nullptr;
  int64_t held_rows_ = 0;
  int64_t held_columns_ = 0;
};

}  // namespace shardtensor::internal
