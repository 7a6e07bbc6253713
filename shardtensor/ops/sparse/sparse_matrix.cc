#include <array>
#include <utility>

#include "shardtensor/core/primitive.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/sparse.h"
#include "shardtensor/ops/sparse/product.h"

namespace shardtensor {

using namespace internal;

SparseMatrix::SparseMatrix(std::shared_ptr<const SparsePattern> pattern, const ShardTensor& values)
    : pattern_(std::move(pattern)), values_spec_(values.spec()) {
  store(values);
}

// Halves are stored as float32, in which their duplicates add up and their products run.
void SparseMatrix::store(const ShardTensor& values) {
  permit_row_exchange(pattern_->stored_spec(), 0);
  dtype_ = values.dtype();
  stored_ = sum_selected(pattern_->given(), converted_to(values, at_least_single(dtype_)));
}

const SparsePattern& SparseMatrix::pattern(const char* operation) const {
  if (!defined()) fail_argument("%s: the matrix is undefined; assign one to it first", operation);
  return *pattern_;
}

const ShardSpec& SparseMatrix::values_spec() const {
  pattern("values_spec");
  return *values_spec_;
}

Shape SparseMatrix::shape() const {
  const auto& [columns, rows] = pattern("shape").specs().lists();
  return is_transposed_ ? Shape{columns.shape()[0], rows.shape()[0]}
                        : Shape{rows.shape()[0], columns.shape()[0]};
}

SparseMatrix SparseMatrix::with_values(const ShardTensor& values) const {
  const ShardSpec& given = pattern("with_values").given().result;
  const OperatorCall call("with_values", values);
  if (values.mesh() != given.mesh() || values.shape() != given.shape())
    throw_invalid_argument("pass one value for each of the %d entries that were given, on %s",
                           given.shape()[0], to_string(given.mesh()));
  SparseMatrix matrix = *this;
  matrix.store(values);
  return matrix;
}

ShardTensor SparseMatrix::operator()(const ShardTensor& x) const {
  pattern("matmul");
  const std::array operands = {stored_, x};
  const OperatorCall call("matmul", operands);
  if (x.ndim() < 1 || x.ndim() > 2 || x.shape()[0] != shape()[1])
    throw_invalid_argument(
        "a sparse matrix of shape %s, whose values are the first operand, takes a vector "
        "or a matrix of %d rows",
        to_string(shape()), shape()[1]);
  const DType dtype = promote_types(dtype_, x.dtype());
  const DType working = is_inexact(dtype) ? at_least_single(dtype) : DType::kInt64;
  return converted_to(sparse_product(pattern_, converted_to(stored_, working),
                                     converted_to(x, working), is_transposed_),
                      dtype);
}

SparseMatrix transpose(const SparseMatrix& matrix) {
  matrix.pattern("transpose");
  SparseMatrix transposed = matrix;
  transposed.is_transposed_ = !matrix.is_transposed_;
  return transposed;
}

ShardTensor diagonal(const SparseMatrix& matrix) {
  const RowSelection& selection = matrix.pattern("diagonal").diagonal();
  const OperatorCall call("diagonal", matrix.stored_);
  return converted_to(take_selected(selection, matrix.stored_), matrix.dtype_);
}

}  // namespace shardtensor
