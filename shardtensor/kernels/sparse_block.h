#pragma once

#include <cstdint>
#include <vector>

#include "shardtensor/kernels/portable/sparse_args.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// The pattern of a sparse matrix on one device, arranged for products. It holds no values.
///
/// The tensors of a call are compact, and have one dtype: int64, or an inexact one of at least
/// single precision. The dense ones have one or two dimensions.
class SparseBlock {
 public:
  /// A pattern as compressed rows, on the host.
  struct Pattern {
    std::vector<int64_t> starts = {0};
    std::vector<int32_t> columns = {};
    int64_t column_count = 0;
  };

  SparseBlock() = default;
  /// A block that `adds` adds its products to the result, and spends no time on empty rows. Sets
  /// `places[k]` to where the pattern's k-th entry belongs among the values.
  SparseBlock(const Pattern& pattern, bool adds, Device device, std::vector<int32_t>& places);

  /// Returns the transpose, which takes the same values and does not add. It can only multiply.
  SparseBlock transposed() const;

  int64_t entries() const { return columns_.numel(); }

  /// Sets `out` to the product of the block and `dense`, or adds that to it.
  void multiply(const Tensor& out, const Tensor& values, const Tensor& dense) const;
  /// Sets the value of each entry (i, j) to row i of `by_row` times row j of `by_column`.
  void sample(const Tensor& values, const Tensor& by_row, const Tensor& by_column) const;

 private:
  void run(SparseWork::Mode mode, const Tensor& values, const Tensor& by_row,
           const Tensor& by_column) const;

  // These are the arrays that `SparseWork` describes.
  Tensor runs_;
  Tensor rows_;
  Tensor columns_;
  Tensor places_;
  int64_t row_count_ = 0;
  int64_t column_count_ = 0;
  bool adds_ = false;
};

}  // namespace shardtensor::internal
