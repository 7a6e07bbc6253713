#pragma once

// These are the differentiable operators on selected rows. They run inside an `OperatorCall`.

#include <memory>
#include <optional>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/ops/indexing/row_routes.h"

namespace shardtensor::internal {

/// Describes how the rows of a tensor under `source` make up one under `result`. If the result
/// is `Partial`, the ranks along those axes want the same rows, and each supplies those that it
/// holds.
struct RowSelection {
  ShardSpec source;
  ShardSpec result;
  /// The dimension is unset if the rows are *merged*: in both tensors, a row is the last `row_dims`
  /// dimensions, and rows are counted in row-major order through the others.
  std::optional<int> dim;
  std::shared_ptr<const RowRoutes> routes;
  bool may_repeat_rows = false;
  /// This is the lineage of the indices or the mask.
  uint64_t lineage = 0;
  int row_dims = 0;
};

/// Under `no_communication`, throws if rows along `dim` of `source` lie on several ranks.
void permit_row_exchange(const ShardSpec& source, int dim);

/// Plans the selection of `index` along `dim` of tensors under `source`, which is not `Partial`.
/// `updates`, if given, are to be added by it. Collective over the mesh. An index that is out of
/// range throws on all members.
RowSelection select_by_index(const ShardSpec& source, int dim, const ShardTensor& index,
                             const ShardTensor& updates = {});

/// Finds the routes for a selection of merged rows from `source`, which is cut along `dim` wherever
/// it has to be exchanged. This rank's shard has `rows_per_index` rows for each index along `dim`.
/// The `wanted` rows are counted through the pieces of `dim` in turn. Collective over the mesh.
std::shared_ptr<const RowRoutes> routes_to_merged_rows(const ShardSpec& source, int dim,
                                                       int64_t rows_per_index,
                                                       std::vector<int64_t> wanted,
                                                       const ShardSpec& result);

// A call that is given a `started` transfer completes it, and does not read the operand that the
// transfer was started from.

/// Returns the selected rows of `x`. They are stored in `out`, if that is given.
ShardTensor take_selected(const RowSelection& selection, const ShardTensor& x,
                          const ShardTensor& out = {}, RowTransfer* started = nullptr);

/// This is the adjoint, which adds `rows` to their places in zeros. Replicas of the source that
/// have different rows to add make the result `Partial`, and then halves become float32.
ShardTensor sum_selected(const RowSelection& selection, const ShardTensor& rows,
                         RowTransfer* started = nullptr);

/// Returns `x` with `rows` added to their places. The result is stored in `out`, if that is given.
ShardTensor add_selected(const RowSelection& selection, const ShardTensor& x,
                         const ShardTensor& rows, const ShardTensor& out = {},
                         RowTransfer* started = nullptr);

/// Returns the least or the greatest of `x` and the `rows` that go to each of its places. They have
/// one dtype. This has no derivative, and is for use in `Primitive::evaluate`.
ShardTensor extreme_of_selected(ReduceOp op, const RowSelection& selection, const ShardTensor& x,
                                const ShardTensor& rows);

/// Starts a transfer for `take_selected` from `x`, which is under the selection's `source`. It has
/// read `x` by the time that it returns.
void start_taking(const RowSelection& selection, const ShardTensor& x, RowTransfer& transfer);

/// Starts a transfer for the two sums from a copy of `rows`. Those are under the selection's
/// `result`, and have the dtype that the sum runs in: that of its operands, or float32 for halves.
void start_adding(const RowSelection& selection, const ShardTensor& rows, RowTransfer& transfer);

}  // namespace shardtensor::internal
