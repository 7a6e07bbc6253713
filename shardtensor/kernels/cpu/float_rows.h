#pragma once

#include <algorithm>

#include "shardtensor/base/strided/half_rows.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal::cpu {

/// Gives one thread access to runs of a compact matrix's rows as float32, through a buffer if the
/// matrix holds 16-bit floats. The matrix may be undefined, and then `write` does nothing.
class FloatRows {
 public:
  /// Returns the most rows that a run may have.
  static int64_t per_run(int64_t width) { return std::max<int64_t>(4096 / width, 1); }

  explicit FloatRows(const Tensor& matrix)
      : matrix_(matrix), width_(matrix.defined() ? matrix.shape()[1] : 1) {
    if (matrix.defined() && is_half(matrix.dtype()))
      buffer_ = Tensor::empty({per_run(width_) * width_}, DType::kFloat32);
  }

  /// Returns the place of the run that starts at row `first`, without reading it.
  float* place(int64_t first) const {
    return buffer_.defined() ? buffer_.elements<float>()
                             : matrix_.elements<float>() + first * width_;
  }
  const float* read(int64_t first, int64_t count) const {
    if (buffer_.defined()) widen_row(matrix_.dtype(), place(first), halves(first), count * width_);
    return place(first);
  }
  void write(int64_t first, int64_t count) const {
    if (buffer_.defined()) narrow_row(matrix_.dtype(), halves(first), place(first), count * width_);
  }

 private:
  uint16_t* halves(int64_t first) const {
    return static_cast<uint16_t*>(matrix_.raw_data()) + first * width_;
  }

  const Tensor& matrix_;
  int64_t width_;
  Tensor buffer_;
};

}  // namespace shardtensor::internal::cpu
