// Variances and norms.

#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/deviations.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reduce/rescaling.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;
using enum Function;

namespace {

Tensor magnitudes_of(const Tensor& values) {
  return is_complex(values.dtype())
             ? applied(kHypot, kWide, {part_of(values, false), part_of(values, true)})
             : applied(kAbs, kWide, {values});
}

// Of the distances from `centre`, or without one from 0, over all ranks.
Tensor sums_of_squares(const Reduction& reduction, const Tensor& part, const Tensor& centre) {
  const Tensor own = reduction.no_totals(ReduceOp::kSum, kWide);
  if (is_complex(part.dtype())) {
    for (const bool is_imaginary : {false, true})
      sum_deviations(own, part_of(part, is_imaginary),
                     centre.defined() ? part_of(centre, is_imaginary) : centre);
  } else {
    sum_deviations(own, part, centre);
  }
  return reduction.across(ReduceOp::kSum, own, part.dtype());
}

// A total that looks like an underflow is most often a sum of zeros, which needs no second try.
bool is_worth_rescaling(const Reduction& reduction, const Tensor& totals, const Tensor& part) {
  constexpr double kLeastSafeTerm = 0x1p-290;
  return reduction.holds_for_any_terms(!are_in_range(totals) ||
                                       may_have_values_below(part, kLeastSafeTerm));
}

// Two passes, since a sum of squares about 0 would cancel.
struct Scatter {
  Scatter(const Reduction& reduction, const Tensor& part) {
    const DType wide = widest(inexact_dtype(part.dtype()));
    const Tensor sums = is_inexact(part.dtype())
                            ? reduction.own(ReduceOp::kSum, part)
                            : reduction.own(ReduceOp::kSum, wide, part,
                                            [&](const Box& slab) { return part.slice(slab); });
    centre = applied(kDivide, wide,
                     {reduction.across(ReduceOp::kSum, sums, part.dtype()),
                      static_cast<double>(reduction.count())});
    squares = sums_of_squares(reduction, part, centre);
  }

  // Deviations from a mean that is not tiny are either 0, or too large for their squares to
  // underflow. So this is small only where the squares may have.
  Tensor extent() const {
    return applied(kAdd, kWide,
                   {squares, applied(kMultiply, kWide, {magnitudes_of(centre), kOverflowFactor})});
  }

  Tensor centre;
  Tensor squares;
};

ShardTensor spread_gradient(const Reduction& reduction, const BackwardContext& from,
                            double divisor) {
  const ShardSpec& spec = reduction.spec();
  const Tensor terms = aligned(from.saved[0], spec).local();
  const DType working = at_least_single(terms.dtype());
  const auto own = [&](const ShardTensor& totals) {
    return local_for(reduction.unreduced(totals), spec);
  };
  const Tensor scale = applied(kMultiply, kWide,
                               {own(from.gradient()), (from.saved[2].defined() ? 1 : 2) / divisor});
  if (from.saved[2].defined()) {
    const Tensor root = own(from.saved[2]);
    apply(kDivide, kWide, scale, {scale, root});
    apply(kGate, kWide, scale, {root, scale});
  }
  // The mean is taken off in two steps, since its rounding may be as large as the deviations.
  const Tensor centre = own(from.saved[1]);
  const Tensor rounded = as_dtype(centre, working);
  ShardTensor gradient = allocate(operation(), spec, working);
  const Tensor& out = gradient.local();
  apply(kSubtract, working, out, {terms, rounded});
  if (working != centre.dtype()) {
    apply(kSubtract, centre.dtype(), rounded, {centre, rounded});
    apply(kSubtract, working, out, {out, rounded});
  }
  apply(kMultiply, working, out, {out, as_dtype(scale, working)});
  return gradient;
}

ShardTensor spread_of(const ShardTensor& x, const Dims& dims, const VarianceOptions& options,
                      bool is_root) {
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  const DType dtype = real_dtype(inexact_dtype(x.dtype()));
  const Tensor part = aligned(x, reduction.spec()).local();
  Scatter scatter(reduction, part);
  // A variance whose squares underflow does so itself.
  const double least = is_root ? kLeastSafeTotal : 0;
  Tensor factors;
  if (has_range_of_double(x.dtype()) &&
      reduction.holds_anywhere(!are_in_range(scatter.squares, least) &&
                               !are_in_range(scatter.extent(), least)) &&
      is_worth_rescaling(reduction, scatter.extent(), part)) {
    factors = rescaling_factors(scatter.extent(), least);
    scatter = Scatter(reduction, rescaled(part, factors));
    scatter.centre = unscaled(scatter.centre, factors);
  }
  const double divisor = std::max(static_cast<double>(reduction.count()) - options.ddof, 0.0);
  Tensor values = applied(kDivide, kWide, {scatter.squares, divisor});
  if (is_root) apply(kSqrt, kWide, values, {values});
  if (factors.defined()) values = unscaled(is_root ? values : unscaled(values, factors), factors);
  ShardTensor result = reduction.result(values, dtype);
  if (!needs_gradient(x)) return result;
  const ShardTensor root = !is_root         ? ShardTensor()
                           : is_half(dtype) ? reduction.result(values, DType::kFloat32)
                                            : result;
  return record(
      result, {x}, {x, reduction.result(scatter.centre, scatter.centre.dtype()), root},
      [=](const BackwardContext& from, int) { return spread_gradient(reduction, from, divisor); });
}

// Of the magnitudes, to the power `ord`, over all ranks.
Tensor sums_of_powers(const Reduction& reduction, const Tensor& part, double ord) {
  if (ord == 2) return sums_of_squares(reduction, part, {});
  const Tensor own = reduction.own(ReduceOp::kSum, kWide, part, [&](const Box& slab) {
    const Tensor sizes = magnitudes_of(part.slice(slab));
    return ord == 1 ? sizes : applied(kPow, kWide, {sizes, ord});
  });
  return reduction.across(ReduceOp::kSum, own, part.dtype());
}

// Of a finite order other than 0.
Tensor norms_of(const Reduction& reduction, const Tensor& part, double ord) {
  const auto roots_of = [&](const Tensor& totals) {
    return ord == 2 ? applied(kSqrt, kWide, {totals}) : applied(kPow, kWide, {totals, 1 / ord});
  };
  Tensor totals = sums_of_powers(reduction, part, ord);
  if (ord == 1) return totals;
  if ((ord == 2 && !has_range_of_double(part.dtype())) ||
      !reduction.holds_anywhere(!are_in_range(totals, kLeastSafeTotal)))
    return roots_of(totals);
  if (ord == 2) {
    if (!is_worth_rescaling(reduction, totals, part)) return roots_of(totals);
    const Tensor factors = rescaling_factors(totals, kLeastSafeTotal);
    return unscaled(roots_of(sums_of_powers(reduction, rescaled(part, factors), ord)), factors);
  }
  // No fixed factor suits every order, so the term that counts most becomes 1.
  const ReduceOp op = ord > 0 ? ReduceOp::kMax : ReduceOp::kMin;
  const Tensor sizes = magnitudes_of(part);
  const Tensor unit = reduction.across(op, reduction.own(op, sizes), part.dtype());
  apply(kWhere, kWide, unit, {applied(kIsFinite, kWide, {unit}), unit, 0});
  apply(kWhere, kWide, unit, {applied(kEqual, kWide, {unit, 0}), 1, unit});
  apply(kDivide, kWide, sizes, {sizes, unit});
  return applied(kMultiply, kWide, {roots_of(sums_of_powers(reduction, sizes, ord)), unit});
}

ShardTensor norm_as(const ShardTensor& x, DType dtype, const Dims& dims,
                    const NormOptions& options) {
  const double ord = options.ord;
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  if (std::isnan(ord)) throw_invalid_argument("the order is NaN");
  if (ord == 0) return astype(sum(x != 0, dims, {.keepdims = options.keepdims}), dtype);
  if (std::isinf(ord) && (ord < 0 || reduction.count() != 0)) {
    return converted_to((ord > 0 ? max : min)(abs(converted_to(x, inexact_dtype(x.dtype()))), dims,
                                              {.keepdims = options.keepdims}),
                        dtype);
  }
  // With no elements, every positive order gives 0.
  const Tensor values =
      norms_of(reduction, aligned(x, reduction.spec()).local(), std::isinf(ord) ? 1 : ord);
  ShardTensor result = reduction.result(values, dtype);
  if (!needs_gradient(x)) return result;
  const ShardTensor unrounded = is_half(dtype) ? reduction.result(values, DType::kFloat32) : result;
  return record(result, {x}, {x, unrounded}, [=](const BackwardContext& from, int) {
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
  return norm_as(x, real_dtype(inexact_dtype(x.dtype())), dims, options);
}

ShardTensor internal::wide_norm(const ShardTensor& x, double ord) {
  return norm_as(x, kWide, {}, {.ord = ord});
}

}  // namespace shardtensor
