#include "shardtensor/ops/reduce/rescaling.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor::internal {
namespace {

// Beyond this many totals, it is quicker to let a kernel go through them.
constexpr int64_t kMostTotalsRead = 2048;

}  // namespace

bool are_in_range(const Tensor& totals, double least) {
  const int64_t count = totals.numel() * (is_complex(totals.dtype()) ? 2 : 1);
  if (count == 0) return true;
  if (totals.numel() > kMostTotalsRead) {
    const auto summary_of = [&](ReduceOp op) {
      Tensor summary =
          fresh_totals(op, Shape::filled(totals.ndim(), 1), totals.dtype(), totals.device());
      reduce_into(op, summary, totals);
      return summary;
    };
    return are_in_range(summary_of(ReduceOp::kSum)) &&
           (least == 0 || are_in_range(summary_of(ReduceOp::kMin), least));
  }
  const Tensor host =
      totals.device().is_cpu() && totals.is_contiguous() ? totals : totals.to(Device::cpu());
  const std::span values(static_cast<const double*>(host.raw_data()), count);
  return std::ranges::all_of(
      values, [&](double value) { return std::isfinite(value) && std::abs(value) >= least; });
}

Tensor rescaling_factors(const Tensor& totals, double least) {
  using enum Function;
  Tensor factors =
      applied(kWhere, kWide, {applied(kIsFinite, totals.dtype(), {totals}), 1, kOverflowFactor});
  if (least > 0) {
    apply(kWhere, kWide, factors,
          {applied(kLess, kWide, {totals, least}), 1 / kOverflowFactor, factors});
  }
  return factors;
}

Tensor rescaled(const Tensor& values, const Tensor& factors) {
  if (!is_complex(values.dtype())) return applied(Function::kMultiply, kWide, {values, factors});
  // A complex product would turn an infinite part into NaN.
  Tensor products = Tensor::empty(values.shape(), DType::kComplex128, values.device());
  for (const bool is_imaginary : {false, true}) {
    apply(Function::kMultiply, kWide, part_of(products, is_imaginary),
          {part_of(values, is_imaginary), factors});
  }
  return products;
}

Tensor unscaled(const Tensor& values, const Tensor& factors) {
  return rescaled(values, applied(Function::kDivide, kWide, {1, factors}));
}

}  // namespace shardtensor::internal
