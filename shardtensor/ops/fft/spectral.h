#pragma once

// This file declares the distributed transform behind fft.h. It runs inside an `OperatorCall`.

#include <optional>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/kernels/transform.h"

namespace shardtensor::internal {

struct TransformPlan {
  /// Returns the dtype of the result for an input of `dtype`.
  DType result_dtype(DType dtype) const;
  bool keeps_low_modes() const { return !low_modes.empty(); }

  /// Apart from a step from or to real numbers, these may run in any order.
  std::vector<TransformStep> steps;
  double scale = 1;
  /// A last step to real numbers gives this many of them.
  int64_t real_length = 0;
  /// If this is set, the result gets its placements. Otherwise it stays where the last step ran.
  std::optional<ShardSpec> goal = {};
  /// If the spectrum has only its low modes, these are its shape and that of the field. Otherwise
  /// `low_modes` is empty.
  Shape low_modes = {};
  Shape in_space = {};
};

/// Works like the kernel `transform`, along any dimensions and on any device. If `out` is given, it
/// has the result's shape and dtype, and takes the result. This is for `Primitive::evaluate`.
ShardTensor transformed(const ShardTensor& x, const TransformPlan& plan,
                        const ShardTensor& out = {});

/// Works as `transformed` does, always by making each dimension whole in turn if that is possible.
ShardTensor transformed_by_transposes(ShardTensor x, const TransformPlan& plan,
                                      const ShardTensor& out = {});

/// Returns the complex dtype in which numbers of `dtype` are transformed.
DType spectrum_dtype(DType dtype);

/// Returns `x` truncated or padded with zeros along `dim`, which then has the default cuts.
ShardTensor resized(const ShardTensor& x, int dim, int64_t extent);

}  // namespace shardtensor::internal
