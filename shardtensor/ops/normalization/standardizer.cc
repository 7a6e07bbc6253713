#include "shardtensor/ops/normalization/standardizer.h"

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/align.h"
#include "shardtensor/kernels/deviations.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor::internal {

Standardizer::Standardizer(const ShardTensor& x, const ShardTensor& mean, const ShardTensor& scale,
                           DType dtype)
    : part_(x.local()), mean_(local_for(mean, x.spec())), scale_(local_for(scale, x.spec())) {
  using enum Function;
  coefficients_ = Tensor::zeros(with_dim(mean_.shape(), 0, kCoefficients), dtype, part_.device());
  const Tensor centre = coefficients_.select(0, kCenter);
  cast(centre.region(), mean_.region());
  cast(coefficients_.select(0, kScale).region(), scale_.region());
  apply(kMultiply, kWide, coefficients_.select(0, kResidual),
        {applied(kSubtract, kWide, {mean_, centre}), scale_});
  coefficients_.select(0, kSlope).fill(1);
}

Tensor Standardizer::of(const Box& slab) const {
  Box all = slab;
  all.offset = with_dim(slab.offset, 0, 0);
  all.shape = with_dim(slab.shape, 0, kCoefficients);
  Tensor values = Tensor::empty(slab.shape, coefficients_.dtype(), part_.device());
  map_deviations(values, part_.slice(slab), slice_broadcast(coefficients_, all));
  return values;
}

void Standardizer::sum_into(const Tensor& totals, const Tensor& weights) const {
  using enum Function;
  sum_deviations(totals, part_, mean_, weights);
  apply(kMultiply, kWide, totals, {totals, scale_});
}

void Standardizer::map(const Tensor& out, const Tensor& slope, const Tensor& offset,
                       const Tensor& extra, const Tensor& factor) const {
  if (out.numel() == 0) return;
  const Tensor all = coefficients_.clone();
  const auto set = [&](Coefficient which, const Tensor& values) {
    cast(all.select(0, which).region(), expanded(values.region(), mean_.shape()));
  };
  set(kSlope, slope);
  set(kOffset, offset);
  if (extra.defined()) set(kExtraFactor, factor);
  map_deviations(out, part_, all, extra);
}

}  // namespace shardtensor::internal
