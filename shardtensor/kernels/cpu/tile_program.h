#pragma once

// A tile program runs a fused program on a tile that stays in the first-level cache. It is a list
// of steps, each of which is a dense loop or, where there is some, a loop of machine code.

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/cpu/dense_loops.h"
#include "shardtensor/kernels/cpu/machine_code.h"

namespace shardtensor::internal::cpu {

/// The steps refer to *slots*. These are the program's inputs, its outputs, the memory that its
/// machine code prefetches, and then buffers.
class TileProgram {
 public:
  struct Buffer {
    DType dtype;
    /// If this is not negative, the buffer has to be filled with the number of this index.
    int number = -1;
  };

  /// Returns the program from a bounded cache of this thread, and builds it if it is not there.
  /// Sets `was_built` in that case.
  static std::shared_ptr<const TileProgram> cached(const FusedProgram& program, bool& was_built);

  TileProgram(FusedProgram program, bool may_use_machine_code);

  const FusedProgram& source() const { return program_; }
  int first_prefetch() const { return program_.inputs + static_cast<int>(program_.outputs.size()); }
  int first_buffer() const {
    return first_prefetch() + std::min(first_prefetch(), kMostPrefetches);
  }
  const std::vector<Buffer>& buffers() const { return buffers_; }
  /// Returns the dtype of an input or output, which for a reduction is that of its totals.
  DType dtype_of_slot(int slot) const { return slot_dtypes_[slot]; }
  bool is_total(int slot) const {
    return slot >= program_.inputs && program_.outputs[slot - program_.inputs].reduction;
  }
  /// Returns the size of the widest value.
  int64_t widest_item() const { return widest_item_; }
  bool has_machine_code() const { return !code_.empty(); }
  /// Returns whether one loop of machine code does everything.
  bool is_one_loop() const { return steps_.size() == 1 && has_machine_code(); }

  /// Runs the steps. With `is_dense`, no slot but that of a reduction has gaps between its rows.
  /// `total_steps` has, for each output, the bytes between the totals of adjacent
  /// columns.
  void run(const TileRows* slots, int64_t rows, int64_t columns, bool is_dense,
           const NumberLanes* numbers, const int64_t* total_steps) const;

 private:
  class Builder;

  static constexpr int kMostPrefetches = 4;

  struct Step {
    enum class Kind : uint8_t { kMachineCode, kDenseLoop, kConvert, kReduce };

    Kind kind;
    /// The first slot is written, and the others are read.
    std::array<int, kMostOperands + 1> slots = {};
    std::array<int64_t, kMostOperands + 1> items = {};
    int count = 0;
    MachineCode::Loop code = nullptr;
    DenseLoop loop = nullptr;
    std::optional<Converter> converter = {};
    ReduceLoops reduce = {};
  };

  static void run_dense(const Step& step, const TileRows* slots, int64_t rows, int64_t columns);
  static void run_reduction(const Step& step, const TileRows* slots, int64_t rows, int64_t columns,
                            int64_t total_step);

  FusedProgram program_;
  std::vector<Step> steps_;
  std::vector<Buffer> buffers_;
  std::vector<DType> slot_dtypes_;
  std::vector<std::unique_ptr<MachineCode>> code_;
  int64_t widest_item_ = 1;
};

/// Computes one instruction on numbers, with the bits that a program would give.
Scalar evaluate_instruction(const Instruction& instruction, std::span<const Scalar> operands);

}  // namespace shardtensor::internal::cpu
