#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {

/// The tensor whose element at `index` is `fn` of `dot(index, steps)`, converted to `dtype`. By
/// default that is its row-major position. `fn` gets a slab of positions at a time, as int64.
inline ShardTensor generate(const ShardSpec& spec, DType dtype,
                            absl::FunctionRef<Tensor(const Tensor&)> fn, Shape steps = {}) {
  ShardTensor result = allocate(operation(), spec, dtype);
  if (!spec.mesh().is_member() || fill_if_identity(result)) return result;
  if (steps.empty()) steps = compact_strides(spec.shape());
  const int64_t origin = dot(steps, spec.local_box().offset);
  for_each_slab(result.local(), [&](const Box& slab) {
    const Tensor values =
        fn(indices(slab.shape, origin + dot(steps, slab.offset), steps, result.device()));
    cast(result.local().region().subregion(slab), values.region());
  });
  return result;
}

}  // namespace shardtensor::internal
