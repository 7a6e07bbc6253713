#pragma once

// These operators are collective, and send only the rows asked for, each once to a rank. Indices
// and masks are read on the host, so on a GPU they wait for the stream. An index that is out of
// range throws on every member of the mesh.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Returns the slices of `x` along `dim` at `index`, which is one-dimensional, of an integer dtype,
/// and counts from the end where negative. `dim` is cut as a sharded `index` is.
ShardTensor index_select(const Operand& x, int dim, const Operand& index);

/// Returns `x`, with slice i of `source` added at `index[i]` along `dim`. Indices may repeat. See
/// <shardtensor/ops/elementwise.h> for `out`.
ShardTensor index_add(const Operand& x, int dim, const Operand& index, const Operand& source,
                      const ShardTensor& out = {});

/// Returns the elements of `x` along `dim` at `indices`, as NumPy does. The two have the same
/// number of dimensions, and broadcast along the others. Negative indices count from the end.
/// Taking a few elements from a sharded `dim` by replicated indices sends nothing, and gives a
/// `Partial` result.
ShardTensor take_along_axis(const Operand& x, const Operand& indices, int dim = -1);

enum class ScatterOp : uint8_t {
  kSum,
  kMean,  ///< A mean of integers is rounded down.
  kMin,
  kMax,
};

struct ScatterOptions {
  /// This says whether an element of `x` takes part where others arrive. Where none does, the
  /// result is that element in either case.
  bool include_self = true;
};

/// Returns `x`, with each element of `source` combined into the one at its index along `dim`.
/// `source` has the extents of `x` along the other dimensions. `index` has the shape of `source`,
/// or is one-dimensional and has an entry for each of its slices along `dim`. Negative indices
/// count from the end. NaN propagates, and equal extremes share the gradient evenly.
ShardTensor scatter_reduce(const Operand& x, int dim, const Operand& index, const Operand& source,
                           ScatterOp op, const ScatterOptions& options = {});

struct EmbeddingOptions {
  /// This row is looked up as any other is, but gets no gradient. It counts from the end if
  /// negative.
  std::optional<int64_t> padding_index = {};
};

/// Returns the rows of the matrix `table` at `indices`, which have any shape and are not negative.
/// The result has one more dimension. With replicated indices nothing is sent: a table that is
/// sharded by columns gives a result that is too, and one sharded by rows gives a `Partial` result.
ShardTensor embedding(const Operand& indices, const Operand& table,
                      const EmbeddingOptions& options = {});

struct OneHotOptions {
  DType dtype = DType::kInt64;
};

/// Returns zeros with a new last dimension of so many `classes`, and a 1 there at each of the
/// `indices`, which are not negative. The result is cut as they are.
ShardTensor one_hot(const ShardTensor& indices, int64_t classes, const OneHotOptions& options = {});
/// Returns the same under `spec`, whose last dimension is the classes and may be sharded.
ShardTensor one_hot(const Operand& indices, const ShardSpec& spec,
                    const OneHotOptions& options = {});

// The size of these results depends on a mask of bools. Like the `from_local` that infers a shape,
// they are collective over the whole world, so that ranks outside the mesh learn it.

/// Returns the elements of `x` where the mask is true, in row-major order. The two broadcast.
ShardTensor masked_select(const Operand& x, const Operand& mask);

/// Returns the slices of `x` along `dim` where the one-dimensional mask is true. They stay on their
/// ranks.
ShardTensor compress(const Operand& mask, const Operand& x, int dim = 0);

}  // namespace shardtensor
