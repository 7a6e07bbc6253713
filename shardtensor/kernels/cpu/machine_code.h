#pragma once

// This file turns a stretch of a fused program into one vector loop, so that its values stay in
// registers. It uses only instructions that round exactly, so it gives the bits of the dense loops.

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "shardtensor/kernels/portable/fused_program.h"

namespace shardtensor::internal::cpu {

/// Says where the rows of one value of a tile are. The elements of a row are consecutive.
struct TileRows {
  std::byte* data;
  int64_t row_step;
};

/// A number, repeated to fill a vector. True has all its bits set.
struct alignas(32) NumberLanes {
  std::array<std::byte, 32> bytes;
};

/// A segment is a list of instructions on one floating-point dtype, on the complex dtype that has
/// such parts, and on bools.
struct Segment {
  struct Store {
    int value;
    int slot;
  };

  DType dtype;
  std::vector<int> instructions = {};
  std::vector<Store> stores = {};
  /// The loop asks the cache for the elements of these slots, and does not read them.
  std::vector<int> prefetches = {};
};

class MachineCode {
 public:
  /// It reads and writes bools in whole vectors, and so up to 7 bytes beyond the end of a row.
  using Loop = void (*)(const TileRows* slots, int64_t rows, int64_t columns,
                        const NumberLanes* numbers);

  virtual ~MachineCode() = default;
  virtual Loop loop() const = 0;
};

/// Returns whether there is a generator for this processor, which takes x86-64 with AVX2.
bool has_machine_code();

/// Returns the dtype of the segments that can hold an instruction, which is bool if all can, or
/// nothing if none can.
std::optional<DType> segment_dtype(const FusedProgram& program, const Instruction& instruction);

/// Generates the loop for a segment. `slots` gives the slot of each value that it reads from
/// outside. Returns null if the system refuses executable memory.
std::unique_ptr<MachineCode> generate_machine_code(const FusedProgram& program,
                                                   const Segment& segment,
                                                   std::span<const int> slots);

}  // namespace shardtensor::internal::cpu
