#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/kernels/sparse_block.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/row_selection.h"

namespace shardtensor::internal {

/// The row and the column of each of some entries.
struct SparseCoordinates {
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;
};

/// All that a sparse matrix has but its values.
///
/// A rank keeps its rows as two blocks. One has the columns for which the rank holds the dense
/// operand, and the other has the rest, which are its *ghosts*. The *stored values* are a list in
/// which each rank has those of the first block, those of the second, and then one 0.
class SparsePattern {
 public:
  struct Blocks {
    SparseBlock own;
    SparseBlock ghost;
  };

  /// `vectors` has the specs of the operand and of the product, which the same axes shard. Under
  /// `given`, which those axes shard too, this rank has the `entries`. They are in range.
  ///
  /// Collective over the mesh's metadata group, inside an `OperatorCall`.
  SparsePattern(const RowSpecs::Pair& vectors, const ShardSpec& given, SparseCoordinates entries,
                uint64_t lineage);

  const RowSpecs& specs() const { return specs_; }
  uint64_t lineage() const { return lineage_; }
  /// Selects, from the stored values, the one that each given entry adds to.
  const RowSelection& given() const { return *given_; }
  /// Selects the diagonal from the stored values.
  const RowSelection& diagonal() const { return *diagonal_; }
  const ShardSpec& stored_spec() const { return given_->source; }

  /// These routes fetch the ghosts' rows of the dense operand.
  const RowRoutes& ghosts() const { return *ghosts_; }
  int64_t ghost_count() const { return ghost_count_; }
  const Blocks& blocks() const { return blocks_; }
  /// The transposes are made at their first use.
  const Blocks& transposed_blocks() const;

 private:
  RowSpecs specs_;
  uint64_t lineage_;
  std::optional<RowSelection> given_;
  std::optional<RowSelection> diagonal_;
  std::shared_ptr<const RowRoutes> ghosts_;
  int64_t ghost_count_ = 0;
  Blocks blocks_;
  mutable std::optional<Blocks> transposed_blocks_;
};

}  // namespace shardtensor::internal
