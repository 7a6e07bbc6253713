#include "shardtensor/base/strided/combine.h"

#include <limits>

#include "shardtensor/base/gpu/task_list.h"
#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/base/strided/walk.h"
#include "shardtensor/base/util/avx2.h"

namespace shardtensor::internal {
namespace {

template <ReduceOp kOp, typename T>
void combine_tile(const Tile& tile) {
  for_each_pair<T, T>(tile, [](T& to, const T& from) { to = combined<kOp>(to, from); });
}

// The gradients of halves are summed over the ranks by this loop.
template <typename Half>
SHARDTENSOR_ALSO_IN_AVX2 void add_half_tile(const Tile& tile) {
  combine_tile<ReduceOp::kSum, Half>(tile);
}

template <typename T>
T extreme(bool is_highest) {
  if constexpr (std::is_integral_v<T>) {
    return is_highest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
  } else {
    const float infinity = std::numeric_limits<float>::infinity() * (is_highest ? 1.0F : -1.0F);
    if constexpr (kIsComplex<T>) {
      return T(infinity, infinity);
    } else {
      return T(infinity);
    }
  }
}

}  // namespace

void combine(ReduceOp op, const Region& to, const Region& from) {
  if (!to.device.is_cpu()) {
    cuda::TaskList task_list;
    task_list.combine(op, to, from);
    return task_list.run();
  }
  if (op == ReduceOp::kSum && is_half(to.dtype)) {
    return walk(to, from,
                to.dtype == DType::kFloat16 ? &add_half_tile<Float16> : &add_half_tile<BFloat16>);
  }
  walk(to, from, dispatch_element(to.dtype, [op]<typename T>(T) {
         return dispatch_op(op, [](auto chosen) { return &combine_tile<chosen(), T>; });
       }));
}

Scalar identity(ReduceOp op, DType dtype) {
  return dispatch(dtype, [op]<typename T>(T zero) -> Scalar {
    if (op == ReduceOp::kSum) return zero;
    return op == ReduceOp::kProduct ? T(1) : extreme<T>(op == ReduceOp::kMin);
  });
}

}  // namespace shardtensor::internal
