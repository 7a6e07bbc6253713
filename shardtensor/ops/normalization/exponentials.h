#pragma once

#include "shardtensor/ops/reduce/reduction.h"

namespace shardtensor::internal {

/// Holds the total of the exponentials of a tensor. The maximum is subtracted first, if it is
/// finite, so that they cannot overflow.
struct Exponentials {
  /// With `keeps`, the exponentials are left in `values`. Collective.
  Exponentials(const ShardTensor& x, const Reduction& reduction, bool keeps);

  Tensor log_total() const;

  DType working;
  Tensor part;
  Tensor shift;
  Tensor values;
  Tensor total;
};

}  // namespace shardtensor::internal
