#pragma once

// All of these reductions are collective, and give NumPy's dtypes. A result of one element is
// replicated, with the same bits on every rank: read it with `item<T>()`. Sums run in 64 bits.

#include "shardtensor/ops/operand.h"

namespace shardtensor {

struct ReduceOptions {
  /// This keeps each reduced dimension, with the extent 1.
  bool keepdims = false;
};

struct SumOptions {
  bool keepdims = false;
  /// This makes the bits depend on the values alone, and not on the layout, the ranks or the
  /// device.
  bool reproducible = false;
};

struct VarianceOptions {
  bool keepdims = false;
  /// The divisor is the count minus `ddof`.
  double ddof = 0;
};

struct NormOptions {
  bool keepdims = false;
  /// This is the order of the vector norm. Any order works, including 0 and the infinities.
  double ord = 2;
};

// Where the next seven operators reduce a sharded dimension to more than one element, they send
// nothing and return a `Partial` tensor, unless they are `reproducible` or of a 16-bit float.

/// Bools and integers give int64, or uint64 if unsigned.
ShardTensor sum(const ShardTensor& x, const Dims& dims = {}, const SumOptions& options = {});
/// Bools and integers give float64. The result is NaN if there are no elements.
ShardTensor mean(const ShardTensor& x, const Dims& dims = {}, const SumOptions& options = {});
/// Returns the sum of `a * b`, with no conjugate: by default, the inner product of two whole
/// tensors.
ShardTensor dot(const Operand& a, const Operand& b, const Dims& dims = {},
                const SumOptions& options = {});
/// The result is NaN if any element is. These throw if there are no elements. Ties share the
/// gradient evenly.
ShardTensor min(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
ShardTensor max(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
ShardTensor any(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
ShardTensor all(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});

// In the operators below, the ranks that share a reduced dimension exchange only tensors of the
// result's size.

/// The product has the same dtype as `sum` gives.
ShardTensor prod(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
/// Returns the first position of the extreme or of a NaN, counted row-major through `dims`, as
/// int64.
ShardTensor argmin(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
ShardTensor argmax(const ShardTensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
ShardTensor var(const ShardTensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
ShardTensor std(const ShardTensor& x, const Dims& dims = {}, const VarianceOptions& options = {});
/// Takes the elements along `dims` as one vector, so a matrix gets its Frobenius norm.
ShardTensor norm(const ShardTensor& x, const Dims& dims = {}, const NormOptions& options = {});
ShardTensor logsumexp(const ShardTensor& x, const Dims& dims = {},
                      const ReduceOptions& options = {});

// These keep the shape and the cuts of `x`.

ShardTensor softmax(const ShardTensor& x, const Dims& dims);
ShardTensor log_softmax(const ShardTensor& x, const Dims& dims);
ShardTensor cumsum(const ShardTensor& x, int dim);
/// Returns the cumulative sums of `flatten(x)`.
ShardTensor cumsum(const ShardTensor& x);

}  // namespace shardtensor
