#pragma once

#include <span>
#include <vector>

#include "shardtensor/stencil/cell_space.h"

namespace shardtensor::internal {

/// Holds the running totals of a kernel's reductions.
///
/// A loop that added to one total could not be vectorised, so each position along a row has a total
/// of its own. The CPU's threads take whole *blocks* of rows, each with such a row of totals, and
/// so the result does not depend on their number. On a GPU, each thread has a total.
class RunningTotals {
 public:
  /// This rank is about to compute at most so many `cells`.
  RunningTotals(const CellSpace& space, std::span<const Parameter> parameters, int64_t cells);

  bool empty() const { return reductions_.empty(); }
  int64_t blocks() const { return blocks_; }
  int64_t row_length() const { return row_length_; }

  /// Points the operands of the reductions at the totals of one block.
  void bind(std::span<Rows::Operand> operands, int64_t block) const;

  /// Combines the totals of all ranks. Collective.
  void finish(uint64_t lineage, std::span<ShardTensor> results) const;

 private:
  struct Reduction {
    int position;
    Parameter parameter;
    Tensor totals;
  };

  const CellSpace& space_;
  int64_t blocks_ = 1;
  int64_t row_length_ = INT64_MAX;
  std::vector<Reduction> reductions_;
};

}  // namespace shardtensor::internal
