#pragma once

#include <memory>
#include <optional>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

namespace internal {
class SparsePattern;
}  // namespace internal

struct SparseOptions {
  /// This is the spec of the vectors that the matrix multiplies, which gives the number of columns.
  /// By default it is the spec of the rows, so the matrix is square.
  std::optional<ShardSpec> columns = {};
};

/// A `SparseMatrix` has its rows sharded as a vector's are. It never changes, and copies are cheap.
///
///     auto a = SparseMatrix::from_coo(b.spec(), i, j, values);
///     ShardTensor residual = b - matmul(a, x);
///
/// Each factory takes the `spec` of the product with a vector, of which only the first dimension
/// counts. Indices are global, from 0, and of any integer dtype. Entries may come in any order, and
/// those with the same row and column add up. All arrays are copied, and gradients reach `values`.
///
/// The factories are collective over the whole world, like the `from_local` that infers a shape. A
/// malformed matrix throws on every rank. The other calls are collective over the mesh.
class SparseMatrix {
 public:
  /// Makes an undefined matrix, which allows only assignment and `defined()`.
  SparseMatrix() = default;

  /// Makes a matrix from coordinate lists, under any layouts: entry k is `values[k]`, in row
  /// `rows[k]` and column `columns[k]`.
  static SparseMatrix from_coo(const ShardSpec& spec, const ShardTensor& rows,
                               const ShardTensor& columns, const ShardTensor& values,
                               const SparseOptions& options = {});
  /// Makes a matrix from compressed rows, under any layouts: row i has the entries from
  /// `row_starts[i]` up to `row_starts[i + 1]`.
  static SparseMatrix from_csr(const ShardSpec& spec, const ShardTensor& row_starts,
                               const ShardTensor& columns, const ShardTensor& values,
                               const SparseOptions& options = {});

  // The next two take each rank's own arrays, on the CPU or on the mesh's device.

  /// Each rank passes any entries, of any rows.
  static SparseMatrix from_local_coo(const ShardSpec& spec, const Tensor& rows,
                                     const Tensor& columns, const Tensor& values,
                                     const SparseOptions& options = {});
  /// Each rank passes the rows that `spec` gives it, with `row_starts` that begin at 0.
  static SparseMatrix from_local_csr(const ShardSpec& spec, const Tensor& row_starts,
                                     const Tensor& columns, const Tensor& values,
                                     const SparseOptions& options = {});

  /// Returns a matrix of the same pattern, without planning again. There is one value for each
  /// entry that the factory got, in that order, and of any dtype.
  SparseMatrix with_values(const ShardTensor& values) const;
  /// Returns the spec of the values that the factory got. For a matrix from local arrays, it gives
  /// each rank the entries that it passed, so `from_local` takes new ones under it.
  const ShardSpec& values_spec() const;

  bool defined() const { return pattern_ != nullptr; }
  /// Returns the numbers of rows and of columns.
  Shape shape() const;
  DType dtype() const { return dtype_; }

  /// Returns `matmul(*this, x)`, so that a matrix can be passed to a solver as its operator.
  ShardTensor operator()(const ShardTensor& x) const;

 private:
  friend SparseMatrix transpose(const SparseMatrix& matrix);
  friend ShardTensor diagonal(const SparseMatrix& matrix);

  SparseMatrix(std::shared_ptr<const internal::SparsePattern> pattern, const ShardTensor& values);
  void store(const ShardTensor& values);
  const internal::SparsePattern& pattern(const char* operation) const;

  std::shared_ptr<const internal::SparsePattern> pattern_;
  std::optional<ShardSpec> values_spec_;
  ShardTensor stored_;
  DType dtype_ = DType::kFloat64;
  bool is_transposed_ = false;
};

/// Returns the product with a vector or a dense matrix, in their promoted dtype. Its rows are cut
/// as those of `matrix`. A rank fetches the rows of `x` that it lacks while it works on the others.
inline ShardTensor matmul(const SparseMatrix& matrix, const ShardTensor& x) { return matrix(x); }

/// Returns the transpose, which shares the entries of `matrix`. It does not communicate.
SparseMatrix transpose(const SparseMatrix& matrix);

/// Returns the main diagonal, with 0 where there is no entry. It does not communicate.
ShardTensor diagonal(const SparseMatrix& matrix);

}  // namespace shardtensor
