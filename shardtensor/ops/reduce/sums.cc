// Sums, means and inner products.

#include <bit>
#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/deviations.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reduce/rescaling.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;

namespace {

// How far below the largest term a reproducible sum still counts bits.
constexpr int kReproducedBits = 106;

// Each term is cut into whole-number digits, in a unit that follows from the largest. Integers add
// up to the same in any order, and so few bits go into a digit that its sum cannot overflow.
Tensor reproducible_real_sum(const Reduction& reduction, const Tensor& part, DType dtype,
                             double divisor, Reduction::Terms terms) {
  using enum Function;
  const auto extreme = [&](ReduceOp op) {
    return reduction.across(op, reduction.own(op, kWide, part, terms), dtype);
  };
  const Tensor high = extreme(ReduceOp::kMax);
  const Tensor low = extreme(ReduceOp::kMin);
  const Tensor largest = applied(kMaximum, kWide, {high, applied(kNegative, kWide, {low})});
  const Tensor unit = applied(kBinade, kWide, {largest});

  const int width =
      std::min(62 - static_cast<int>(std::bit_width(static_cast<uint64_t>(reduction.count()))), 53);
  const double base = std::ldexp(1.0, width);
  std::vector<Tensor> digits(ceil_div(kReproducedBits, width));
  for (Tensor& digit : digits) digit = Tensor::zeros(unit.shape(), DType::kInt64, unit.device());
  for_each_slab(part, [&](const Box& slab) {
    const Tensor rest = applied(kDivide, kWide, {terms(slab), slice_broadcast(unit, slab)});
    const Tensor whole = Tensor::empty(rest.shape(), kWide, rest.device());
    for (const Tensor& digit : digits) {
      apply(kMultiply, kWide, rest, {rest, base});
      apply(kTrunc, kWide, whole, {rest});
      apply(kSubtract, kWide, rest, {rest, whole});
      reduce_into(ReduceOp::kSum, slice_broadcast(digit, slab), whole);
    }
  });

  // From the highest digit down, so that what cancels does so before the lower ones are rounded.
  Tensor total = Tensor::zeros(unit.shape(), kWide, unit.device());
  double worth = 1;
  for (const Tensor& digit : digits) {
    worth /= base;
    apply(kAdd, kWide, total,
          {total,
           applied(kMultiply, kWide, {reduction.across(ReduceOp::kSum, digit, dtype), worth})});
  }
  apply(kDivide, kWide, total, {total, divisor});
  apply(kMultiply, kWide, total, {total, unit});
  if (reduction.count() == 0) return total;
  const Tensor wild = applied(kAdd, kWide, {high, low});
  apply(kWhere, kWide, wild, {applied(kIsNan, kWide, {wild}), NAN, wild});
  return applied(kWhere, kWide, {applied(kIsFinite, kWide, {largest}), total, wild});
}

Tensor reproducible_sum(const Reduction& reduction, const Tensor& part, DType dtype, double divisor,
                        Reduction::Terms terms) {
  if (!is_complex(dtype)) return reproducible_real_sum(reduction, part, dtype, divisor, terms);
  Tensor totals;
  for (const bool is_imaginary : {false, true}) {
    const Tensor sums =
        reproducible_real_sum(reduction, part, dtype, divisor,
                              [&](const Box& slab) { return part_of(terms(slab), is_imaginary); });
    if (!is_imaginary) totals = Tensor::empty(sums.shape(), DType::kComplex128, sums.device());
    part_of(totals, is_imaginary).copy_from(sums);
  }
  return totals;
}

// A complex division would turn an infinite part into NaN.
Tensor divided(const Tensor& totals, double divisor) {
  const Tensor reals = is_complex(totals.dtype()) ? parts_of(totals) : totals;
  if (divisor != 1) apply(Function::kDivide, DType::kFloat64, reals, {reals, divisor});
  return totals;
}

ShardTensor summed(const ShardTensor& x, DType dtype, const Dims& dims, const SumOptions& options,
                   bool is_mean) {
  const bool is_reproduced = options.reproducible && is_inexact(dtype);
  const bool is_linear = x.dtype() == dtype && !is_half(dtype) && !is_reproduced;
  const ShardTensor terms = aligned(x, common_spec({&x, 1}, is_linear));
  const Reduction reduction(terms.spec(), dims, options.keepdims);
  const Tensor& part = terms.local();
  const double divisor = is_mean ? static_cast<double>(reduction.count()) : 1;
  const auto slice = [&](const Box& slab) { return part.slice(slab); };

  ShardTensor result;
  if (is_reproduced) {
    result = reduction.result(reproducible_sum(reduction, part, dtype, divisor, slice), dtype);
  } else {
    const bool is_pending = reduction.leaves_pending(dtype);
    const auto finished = [&](const Tensor& own) {
      return divided(is_pending ? own : reduction.across(ReduceOp::kSum, own, x.dtype()), divisor);
    };
    Tensor totals = finished(widest(dtype) == widest(x.dtype())
                                 ? reduction.own(ReduceOp::kSum, part)
                                 : reduction.own(ReduceOp::kSum, dtype, part, slice));
    // These totals are either this rank's own, or one that all ranks have.
    if (is_mean && has_range_of_double(x.dtype()) && !are_in_range(totals)) {
      const Tensor factors = rescaling_factors(totals);
      totals = unscaled(finished(reduction.own(ReduceOp::kSum, rescaled(part, factors))), factors);
    }
    result = is_pending ? reduction.pending_result(ReduceOp::kSum, totals, dtype, x.dtype())
                        : reduction.result(totals, dtype);
  }
  return record(result, {x}, {}, [=, of_x = x.dtype()](const BackwardContext& from, int) {
    ShardTensor gradient = from.gradient();
    // A half cannot hold a large count.
    if (is_mean) gradient = converted_to(gradient, at_least_single(dtype)) / divisor;
    gradient = converted_to(gradient, of_x);
    return spread_over(reduction.unreduced(gradient), without_partial(reduction.spec()));
  });
}

}  // namespace

ShardTensor internal::sum_as(const ShardTensor& x, DType dtype, const Dims& dims,
                             const SumOptions& options) {
  return summed(x, dtype, dims, options, /*is_mean=*/false);
}

ShardTensor internal::wide_weighted_sum(const ShardTensor& terms, const ShardTensor& weights,
                                        const Operand& divisor) {
  const std::array operands = {terms, weights};
  const Reduction reduction(common_spec(std::span(operands).first(weights.defined() ? 2 : 1)), {},
                            /*keepdims=*/false);
  const Tensor part = aligned(terms, reduction.spec()).local();
  const Tensor own_weights =
      weights.defined() ? aligned(weights, reduction.spec()).local() : Tensor();
  const ShardTensor variable = divisor.sharded() != nullptr ? *divisor.sharded() : ShardTensor();
  const double constant = variable.defined() ? 1 : divisor.number()->to<double>(operation());
  const auto quotient_of = [&](const Tensor& values) {
    const Tensor own = reduction.no_totals(ReduceOp::kSum, kWide);
    weights.defined() ? sum_deviations(own, values, {}, own_weights)
                      : reduce_into(ReduceOp::kSum, own, values);
    Tensor total = divided(reduction.across(ReduceOp::kSum, own, terms.dtype()), constant);
    if (variable.defined()) apply(Function::kDivide, kWide, total, {total, variable.local()});
    return total;
  };
  Tensor quotient = quotient_of(part);
  if (has_range_of_double(terms.dtype()) && !are_in_range(quotient)) {
    const Tensor factors = rescaling_factors(quotient);
    quotient = unscaled(quotient_of(rescaled(part, factors)), factors);
  }
  ShardTensor result = reduction.result(quotient, kWide);
  if (!needs_gradient(std::array{terms, weights, variable})) return result;
  const auto saved_for = [](const ShardTensor& input, const ShardTensor& other) {
    return needs_gradient(input) ? other : ShardTensor();
  };
  return record(
      result, {terms, weights, variable},
      {saved_for(weights, terms), saved_for(terms, weights), variable, saved_for(variable, result)},
      [spec = reduction.spec(), constant, dtype = terms.dtype()](const BackwardContext& from,
                                                                 int input) {
        const ShardTensor share =
            from.saved[2].defined() ? from.gradient() / from.saved[2] : from.gradient() / constant;
        if (input == 2) return -share * from.saved[3];
        const ShardTensor& other = from.saved[1 - input];
        return other.defined() ? converted_to(share, dtype) * other
                               : spread_over(converted_to(share, dtype), spec);
      });
}

ShardTensor sum(const ShardTensor& x, const Dims& dims, const SumOptions& options) {
  const OperatorCall call("sum", x);
  return summed(x, is_inexact(x.dtype()) ? x.dtype() : widest(x.dtype()), dims, options,
                /*is_mean=*/false);
}

ShardTensor mean(const ShardTensor& x, const Dims& dims, const SumOptions& options) {
  const OperatorCall call("mean", x);
  return summed(x, inexact_dtype(x.dtype()), dims, options, /*is_mean=*/true);
}

ShardTensor dot(const Operand& a, const Operand& b, const Dims& dims, const SumOptions& options) {
  const std::vector<ShardTensor> pair = on_one_mesh("dot", Operands{a, b});
  const OperatorCall call("dot", pair);
  const DType dtype = result_type(pair);
  const Reduction reduction(common_spec(pair), dims, options.keepdims);
  const Tensor left = local_for(pair[0], reduction.spec());
  const Tensor right = local_for(pair[1], reduction.spec());
  const Tensor part = expanded(left, reduction.spec().local_box().shape);
  // A GPU multiplies complex64 as complex128, so that is how to get the same bits on both devices.
  const DType working = options.reproducible ? widest(dtype) : at_least_single(dtype);
  const auto products = [&](const Box& slab) {
    return applied(Function::kMultiply, working,
                   {slice_broadcast(left, slab), slice_broadcast(right, slab)});
  };
  const ShardTensor result =
      options.reproducible && is_inexact(dtype)
          ? reduction.result(reproducible_sum(reduction, part, dtype, 1, products), dtype)
          : reduction.pending_result(
                ReduceOp::kSum, reduction.own(ReduceOp::kSum, dtype, part, products), dtype, dtype);
  const auto if_wanted = [&](int input) {
    return needs_gradient(pair[1 - input]) ? pair[input] : ShardTensor();
  };
  return record(result, {pair[0], pair[1]}, {if_wanted(0), if_wanted(1)},
                [=](const BackwardContext& from, int input) {
                  // The products are still to be summed if the input was broadcast.
                  const bool is_broadcast = from.spec_of(input).shape() != reduction.spec().shape();
                  const ShardTensor gradient =
                      converted_to(from.gradient(), is_broadcast ? at_least_single(dtype) : dtype);
                  return spread_over(reduction.unreduced(gradient), reduction.spec()) *
                         conjugated(from.saved[1 - input]);
                });
}

}  // namespace shardtensor
