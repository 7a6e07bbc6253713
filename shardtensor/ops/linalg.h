#pragma once

// All of these operators are collective. Dimensions before the last two are a batch, which
// broadcasts.

#include <string_view>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// As in NumPy, a one-dimensional operand is a vector. Where the inner dimension is sharded, the
/// result may be `Partial`. A result of a single element is replicated.
ShardTensor matmul(const Operand& a, const Operand& b);

/// Returns `matmul(x, transpose(weight)) + bias`, for a `weight` of [outputs, inputs]. An undefined
/// `bias` means none.
ShardTensor linear(const Operand& x, const Operand& weight, const Operand& bias = ShardTensor());

/// Takes NumPy's subscripts, as in `einsum("bij,bjk->bik", {a, b})`, with "...", repeated letters
/// and an implicit output. Operands are multiplied in pairs, the one with the smallest product
/// first.
ShardTensor einsum(std::string_view subscripts, const Operands& operands);

// Each matrix is factorised on one rank, so the solvers below shard only the batch or the columns
// of `b`. Integers give float64, and 16-bit floats float32.

/// Returns the lower Cholesky factor of Hermitian matrices, whose lower triangles alone are read.
/// Throws on every member unless all are positive definite; a NaN may pass.
ShardTensor cholesky(const ShardTensor& a);

/// Returns the `x` for which `matmul(a, x)` is `b`, which is a vector if it has one dimension.
/// Throws on every member if a matrix is singular.
ShardTensor solve(const Operand& a, const Operand& b);

/// Returns the cross products of the vectors along `dim`, which has the extent 3 in both operands.
/// The other dimensions broadcast, and `dim` counts among those of the result.
ShardTensor cross(const Operand& a, const Operand& b, int dim = -1);

struct TriangularOptions {
  /// This says which triangle of `a` to read.
  bool upper = false;
  /// If this is set, the diagonal is taken to be 1.
  bool unit_diagonal = false;
};

/// Works like `solve` for triangular matrices, but does not check them. A 0 on a diagonal gives
/// infinities or NaN.
ShardTensor solve_triangular(const Operand& a, const Operand& b,
                             const TriangularOptions& options = {});

}  // namespace shardtensor
