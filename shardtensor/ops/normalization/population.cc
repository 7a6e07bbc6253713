#include "shardtensor/ops/normalization/population.h"

#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/deviations.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/rescaling.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::internal {

Moments with_scale(Moments moments, double eps) {
  using enum Function;
  const Tensor scale = applied(kAdd, kWide, {moments.variance.local(), eps});
  apply(kSqrt, kWide, scale, {scale});
  apply(kDivide, kWide, scale, {1, scale});
  moments.scale = wrap(moments.variance.spec(), scale);
  return moments;
}

ShardTensor Population::average(const Tensor& own) const {
  using enum Function;
  const Tensor totals = reduction.across(ReduceOp::kSum, own, working);
  const ShardTensor means =
      reduction.result(applied(kDivide, kWide, {totals, reduction.count()}), kWide);
  return over_groups(means);
}

ShardTensor Population::mean_of(const ShardTensor& x) const {
  return expand_to(over_groups(mean(x, reduction.dims(), {.keepdims = true})), reduction.spec());
}

ShardTensor Population::over_groups(const ShardTensor& means) const {
  if (group <= 1) return means;
  const Shape& shape = means.shape();
  const Shape grouped = {shape[0], shape[1] / group, group};
  return reshape(broadcast_to(mean(reshape(means, grouped), 2, {.keepdims = true}), grouped),
                 shape);
}

Moments Population::moments_of(const ShardTensor& x, double eps) const {
  Moments moments = with_scale(plain_moments_of(x), eps);
  if (!has_range_of_double(x.dtype())) return moments;
  const bool overflows = !are_in_range(moments.variance.local());
  // Averaging over groups may communicate on any layout, so then all ranks try again together.
  if (!(group > 1 ? holds_on_any_member(x.mesh(), overflows) : reduction.holds_anywhere(overflows)))
    return moments;
  const ShardTensor factors =
      wrap(moments.variance.spec(), rescaling_factors(moments.variance.local()));
  const Moments small =
      plain_moments_of(wrap(x.spec(), rescaled(x.local(), local_for(factors, x.spec()))));
  return {small.mean / factors, small.variance / factors / factors,
          1 / hypot(sqrt(small.variance) / factors, std::sqrt(eps))};
}

Moments Population::plain_moments_of(const ShardTensor& x) const {
  const Tensor& part = x.local();
  const ShardTensor mean = average(
      as_dtype(is_inexact(x.dtype())
                   ? reduction.own(ReduceOp::kSum, part)
                   : reduction.own(ReduceOp::kSum, kWide, part,
                                   [&](const Box& slab) { return part.slice(slab).astype(kWide); }),
               kWide));
  const Tensor squares = reduction.no_totals(ReduceOp::kSum, kWide);
  sum_deviations(squares, part, local_for(mean, x.spec()));
  return {mean, average(squares)};
}

}  // namespace shardtensor::internal
