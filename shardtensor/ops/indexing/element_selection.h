#pragma once

#include "shardtensor/ops/indexing/row_selection.h"

namespace shardtensor::internal {

/// Plans the selection of an element of `x` along `dim` for each entry of `index`. The two have the
/// same number of dimensions, and broadcast along the others. `updates`, if given, have the shape
/// of the result and are to be combined with `x` by it.
///
/// The last dimensions along which `index` broadcasts make up the selection's rows. This runs
/// inside an `OperatorCall`, and is collective over the mesh. An index that is out of range throws
/// on all members.
RowSelection select_elements(const ShardTensor& x, int dim, const ShardTensor& index,
                             const ShardTensor& updates = {});

/// Returns, as int64, how many rows a selection from `select_elements` takes from each place. The
/// result broadcasts to the source.
ShardTensor times_selected(const RowSelection& selection);

}  // namespace shardtensor::internal
