#pragma once

// These operators are collective, and send only the rows asked for, each once to a rank. Indices
// and masks are read on the host, so on a GPU they wait for the stream.

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Returns the slices of `x` along `dim` at `index`, which is one-dimensional, of an integer dtype,
/// and counts from the end where negative. `dim` is cut as a sharded `index` is.
ShardTensor index_select(const Operand& x, int dim, const Operand& index);

/// Returns `x`, with slice i of `source` added at `index[i]` along `dim`. Indices may repeat. See
/// <shardtensor/ops/elementwise.h> for `out`.
ShardTensor index_add(const Operand& x, int dim, const Operand& index, const Operand& source,
                      const ShardTensor& out = {});

// The size of these results depends on a mask of bools. Like the `from_local` that infers a shape,
// they are collective over the whole world, so that ranks outside the mesh learn it.

/// Returns the elements of `x` where the mask is true, in row-major order. The two broadcast.
ShardTensor masked_select(const Operand& x, const Operand& mask);

/// Returns the slices of `x` along `dim` where the one-dimensional mask is true. They stay on their
/// ranks.
ShardTensor compress(const Operand& mask, const Operand& x, int dim = 0);

}  // namespace shardtensor
