// Variances and norms.

#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/kernels/deviations.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduction.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;
using enum Function;

namespace {

Tensor squared_magnitudes(const Tensor& values) {
  if (!is_complex(values.dtype())) return applied(kMultiply, kWide, {values, values});
  const Tensor squares = squared_magnitudes(part_of(values, false));
  apply(kAdd, kWide, squares, {squares, squared_magnitudes(part_of(values, true))});
  return squares;
}

// Two passes, since a sum of squares about 0 would cancel.
ShardTensor spread_of(const ShardTensor& x, const Dims& dims, const VarianceOptions& options,
                      bool is_root) {
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  const DType dtype = inexact_dtype(x.dtype());
  const DType wide = widest(dtype);
  const Tensor part = aligned(x, reduction.spec()).local();
  const Tensor sums = is_inexact(x.dtype())
                          ? reduction.own(ReduceOp::kSum, part)
                          : reduction.own(ReduceOp::kSum, wide, part,
                                          [&](const Box& slab) { return part.slice(slab); });
  const auto count = static_cast<double>(reduction.count());
  const Tensor centre =
      applied(kDivide, wide, {reduction.across(ReduceOp::kSum, sums, x.dtype()), count});
  const Tensor own = reduction.no_totals(ReduceOp::kSum, kWide);
  if (is_complex(dtype)) {
    for (const bool is_imaginary : {false, true})
      sum_deviations(own, part_of(part, is_imaginary), part_of(centre, is_imaginary));
  } else {
    sum_deviations(own, part, centre);
  }
  const Tensor squares = reduction.across(ReduceOp::kSum, own, x.dtype());
  const double divisor = std::max(count - options.ddof, 0.0);
  const Tensor variance = applied(kDivide, kWide, {squares, divisor});
  const ShardTensor result =
      reduction.result(is_root ? applied(kSqrt, kWide, {variance}) : variance, real_dtype(dtype));
  return record(result, {x}, {x, is_root ? result : ShardTensor()}, [=](const Backward& from, int) {
    const ShardTensor terms = aligned(from.saved[0], reduction.spec());
    const ShardTensor& root = from.saved[1];
    // A half cannot hold a large count.
    const ShardTensor gradient = converted_to(from.gradient(), at_least_single(real_dtype(dtype)));
    const ShardTensor scale =
        is_root ? where(root == 0, 0, gradient / root / divisor) : gradient * (2 / divisor);
    const ShardTensor offsets =
        terms - spread_over(mean(terms, reduction.dims(), {.keepdims = true}), terms.spec());
    return offsets * spread_over(reduction.unreduced(scale), terms.spec());
  });
}

}  // namespace

ShardTensor var(const ShardTensor& x, const Dims& dims, const VarianceOptions& options) {
  const OperatorCall call("var", x);
  return spread_of(x, dims, options, /*is_root=*/false);
}

ShardTensor std(const ShardTensor& x, const Dims& dims, const VarianceOptions& options) {
  const OperatorCall call("std", x);
  return spread_of(x, dims, options, /*is_root=*/true);
}

ShardTensor norm(const ShardTensor& x, const Dims& dims, const NormOptions& options) {
  const OperatorCall call("norm", x);
  const double ord = options.ord;
  const DType dtype = real_dtype(inexact_dtype(x.dtype()));
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  if (std::isnan(ord)) reject("the order is NaN");
  if (ord == 0) return astype(sum(x != 0, dims, {.keepdims = options.keepdims}), dtype);
  if (std::isinf(ord) && (ord < 0 || reduction.count() != 0)) {
    return (ord > 0 ? max : min)(abs(converted_to(x, inexact_dtype(x.dtype()))), dims,
                                 {.keepdims = options.keepdims});
  }
  const Tensor part = aligned(x, reduction.spec()).local();
  const Tensor own = reduction.own(ReduceOp::kSum, kWide, part, [&](const Box& slab) {
    const Tensor terms = part.slice(slab);
    if (ord == 2) return squared_magnitudes(terms);
    const Tensor sizes = is_complex(x.dtype())
                             ? applied(kHypot, kWide, {part_of(terms, false), part_of(terms, true)})
                             : applied(kAbs, kWide, {terms});
    return ord == 1 ? sizes : applied(kPow, kWide, {sizes, ord});
  });
  const Tensor total = reduction.across(ReduceOp::kSum, own, x.dtype());
  const ShardTensor result =
      reduction.result(ord == 2 || std::isinf(ord) ? applied(kSqrt, kWide, {total})
                                                   : applied(kPow, kWide, {total, 1 / ord}),
                       dtype);
  return record(result, {x}, {x, result}, [=](const Backward& from, int) {
    const ShardTensor terms = aligned(from.saved[0], reduction.spec());
    const auto spread = [&](const ShardTensor& totals) {
      return spread_over(reduction.unreduced(totals), terms.spec());
    };
    const ShardTensor length = spread(from.saved[1]);
    const ShardTensor slope =
        ord == 2 ? terms / length : sign(terms) * pow(abs(terms) / length, ord - 1);
    return where(terms == 0, 0, spread(from.gradient()) * slope);
  });
}

}  // namespace shardtensor
