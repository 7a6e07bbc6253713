// This file defines sums, means and inner products.

#include <bit>
#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/deviations.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reduce/rescaling.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;

namespace {

// A reproducible sum counts this many bits below its largest term.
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

  // The digits are added from the highest down, so that cancellation happens before the lower ones
  // are rounded.
  Tensor total = Tensor::zeros(unit.shape(), kWide, unit.device());
  double place_value = 1;
  for (const Tensor& digit : digits) {
    place_value /= base;
    apply(kAdd, kWide, total,
          {total, applied(kMultiply, kWide,
                          {reduction.across(ReduceOp::kSum, digit, dtype), place_value})});
  }
  apply(kDivide, kWide, total, {total, divisor});
  apply(kMultiply, kWide, total, {total, unit});
  if (reduction.count() == 0) return total;
  const Tensor non_finite = applied(kAdd, kWide, {high, low});
  apply(kWhere, kWide, non_finite, {applied(kIsNan, kWide, {non_finite}), NAN, non_finite});
  return applied(kWhere, kWide, {applied(kIsFinite, kWide, {largest}), total, non_finite});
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

ExpressionId number_like(ExpressionGraph& graph, double value, ExpressionId model) {
  return model != kRefused ? graph.number(value, ShardSpec(graph.spec_of(model))) : kRefused;
}

// Returns `quotient_of(terms)`, which is linear in the real `terms`. A sum of doubles may overflow
// although its quotient would not, so those are summed at a smaller scale too.
ExpressionId defer_quotient(ExpressionGraph& graph, ExpressionId terms,
                            absl::FunctionRef<ExpressionId(ExpressionId)> quotient_of) {
  using enum Function;
  const ExpressionId plain = quotient_of(terms);
  if (plain == kRefused || !has_range_of_double(graph[terms].dtype)) return plain;
  const ExpressionId small = quotient_of(
      graph.apply(kMultiply, kWide, {terms, number_like(graph, kOverflowFactor, terms)}));
  return graph.apply(
      kWhere, kWide,
      {graph.apply(kIsFinite, kWide, {plain}), plain,
       graph.apply(kDivide, kWide, {small, number_like(graph, kOverflowFactor, small)})});
}

// This primitive computes a sum or a mean, rounded to a given dtype.
class Sum final : public LinearPrimitive {
 public:
  Sum(const ShardTensor& x, DType dtype, const Dims& dims, const SumOptions& options, bool is_mean)
      : dtype_(dtype),
        input_dtype_(x.dtype()),
        is_reproducible_(options.reproducible && is_inexact(dtype)),
        is_mean_(is_mean),
        reduction_(common_spec({&x, 1}, x.dtype() == dtype && !is_half(dtype) && !is_reproducible_),
                   dims, options.keepdims) {}

  uint64_t hash() const override { return hash_of("Sum", reduction_, dtype_, is_mean_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor terms = reshard_if_needed(inputs[0], reduction_.spec());
    const Tensor& part = terms.local();
    const auto slice = [&](const Box& slab) { return part.slice(slab); };
    if (is_reproducible_)
      return {
          reduction_.result(reproducible_sum(reduction_, part, dtype_, divisor(), slice), dtype_)};
    const bool is_pending = reduction_.leaves_pending(dtype_);
    const bool may_overflow = is_mean_ && has_range_of_double(input_dtype_);
    if (may_overflow && !part.device().is_cpu()) {
      const Tensor share = own_share_of_mean(part);
      return {reduction_.pending_result(ReduceOp::kSum, share, dtype_, input_dtype_)};
    }
    const auto finished = [&](const Tensor& own) {
      return divided(is_pending ? own : reduction_.across(ReduceOp::kSum, own, input_dtype_),
                     divisor());
    };
    Tensor totals = finished(widest(dtype_) == widest(input_dtype_)
                                 ? reduction_.own(ReduceOp::kSum, part)
                                 : reduction_.own(ReduceOp::kSum, dtype_, part, slice));
    // These totals are either this rank's own, or one that all ranks have.
    if (may_overflow && !are_in_range(totals)) {
      const Tensor factors = rescaling_factors(totals);
      totals = unscaled(finished(reduction_.own(ReduceOp::kSum, rescaled(part, factors))), factors);
    }
    return {is_pending ? reduction_.pending_result(ReduceOp::kSum, totals, dtype_, input_dtype_)
                       : reduction_.result(totals, dtype_)};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    if (is_reproducible_) return refused(evaluator, "it is reproducible");
    if (is_mean_ && is_complex(dtype_)) return refused(evaluator, "it is complex");
    ExpressionGraph& graph = evaluator.graph();
    const auto sum_of = [&](ExpressionId terms) {
      if (widest(dtype_) != widest(input_dtype_)) terms = graph.cast(terms, dtype_);
      return reduction_.defer_totals(graph, ReduceOp::kSum, terms, dtype_);
    };
    const auto mean_of = [&](ExpressionId terms) {
      const ExpressionId sums = sum_of(terms);
      return graph.apply(Function::kDivide, kWide, {sums, number_like(graph, divisor(), sums)});
    };
    const ExpressionId terms = evaluator.read(inputs[0]);
    return {reduction_.defer_result(
        evaluator, is_mean_ ? defer_quotient(graph, terms, mean_of) : sum_of(terms), dtype_)};
  }

  Tensors vjp(const BackwardContext& context) const override {
    ShardTensor gradient = context.gradient();
    // A half cannot hold a large count.
    if (is_mean_) gradient = converted_to(gradient, at_least_single(dtype_)) / divisor();
    return {reduction_.repeated(converted_to(gradient, input_dtype_))};
  }

 private:
  double divisor() const { return is_mean_ ? static_cast<double>(reduction_.count()) : 1; }

  // Asking whether a sum has overflowed would make the host wait for a GPU. So the terms are always
  // summed again, times a factor that is 1 unless it has.
  Tensor own_share_of_mean(const Tensor& part) const {
    const Tensor factors = rescaling_factors(reduction_.own(ReduceOp::kSum, part));
    const Tensor weights = expanded(factors, part.shape());
    const Tensor totals = reduction_.no_totals(ReduceOp::kSum, input_dtype_);
    if (is_complex(input_dtype_)) {
      for (const bool is_imaginary : {false, true})
        sum_deviations(part_of(totals, is_imaginary), part_of(part, is_imaginary), {}, weights);
    } else {
      sum_deviations(totals, part, {}, weights);
    }
    return unscaled(divided(totals, divisor()), factors);
  }

  DType dtype_;
  DType input_dtype_;
  bool is_reproducible_;
  bool is_mean_;
  Reduction reduction_;
};

// The inputs of this primitive are the terms, their weights and a divisor, of which the last two
// may be left out.
class WideWeightedSum final : public Primitive {
 public:
  WideWeightedSum(const ShardSpec& spec, DType dtype, double divisor)
      : reduction_(spec, {}, /*keepdims=*/false), dtype_(dtype), divisor_(divisor) {}

  uint64_t hash() const override { return hash_of("WideWeightedSum", divisor_); }

  Tensors evaluate(Inputs inputs) const override {
    const Tensor part = reshard_if_needed(inputs[0], reduction_.spec()).local();
    const Tensor weights =
        inputs[1].defined() ? reshard_if_needed(inputs[1], reduction_.spec()).local() : Tensor();
    const auto quotient_of = [&](const Tensor& values) {
      const Tensor own = reduction_.no_totals(ReduceOp::kSum, kWide);
      weights.defined() ? sum_deviations(own, values, {}, weights)
                        : reduce_into(ReduceOp::kSum, own, values);
      Tensor total = divided(reduction_.across(ReduceOp::kSum, own, dtype_), divisor_);
      if (inputs[2].defined()) apply(Function::kDivide, kWide, total, {total, inputs[2].local()});
      return total;
    };
    Tensor quotient = quotient_of(part);
    if (has_range_of_double(dtype_) && !are_in_range(quotient)) {
      const Tensor factors = rescaling_factors(quotient);
      quotient = unscaled(quotient_of(rescaled(part, factors)), factors);
    }
    return {reduction_.result(quotient, kWide)};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    using enum Function;
    ExpressionGraph& graph = evaluator.graph();
    const auto read = [&](int input, const ShardSpec& spec) {
      return graph.broadcast(evaluator.read(inputs[input]), spec);
    };
    const ExpressionId weights = inputs[1].defined() ? read(1, reduction_.spec()) : kRefused;
    const auto quotient_of = [&](ExpressionId terms) {
      if (inputs[1].defined()) terms = graph.apply(kMultiply, kWide, {terms, weights});
      const ExpressionId total = reduction_.defer_across(graph, ReduceOp::kSum, terms);
      if (total == kRefused) return kRefused;
      const ShardSpec spec = graph.spec_of(total);
      return graph.apply(
          kDivide, kWide,
          {total, inputs[2].defined() ? read(2, spec) : graph.number(divisor_, spec)});
    };
    return {reduction_.defer_result(
        evaluator, defer_quotient(graph, read(0, reduction_.spec()), quotient_of), kWide)};
  }

  bool saves_input(int input, WantedInputs wanted) const override {
    return input == 2 || wanted[1 - input];
  }
  bool saves_outputs(WantedInputs wanted) const override { return wanted[2]; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& divisor = context.inputs[2];
    const ShardTensor share =
        divisor.defined() ? context.gradient() / divisor : context.gradient() / divisor_;
    return context.for_each_wanted([&](int input) {
      if (input == 2) return -share * context.outputs[0];
      const ShardTensor& other = context.inputs[1 - input];
      return other.defined() ? converted_to(share, dtype_) * other
                             : expand_to(converted_to(share, dtype_), reduction_.spec());
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    return sum_over_tangents(context, [&](int input) {
      const ShardTensor& tangent = context.tangents[input];
      if (input == 2) return -context.outputs[0] * tangent / context.inputs[2];
      Tensors factors(context.inputs.begin(), context.inputs.end());
      factors[input] = tangent;
      return context.dispatch_on(factors)[0];
    });
  }

 private:
  Reduction reduction_;
  DType dtype_;
  double divisor_;
};

class Dot final : public Primitive {
 public:
  Dot(Inputs pair, const Dims& dims, const SumOptions& options)
      : dtype_(result_type(pair)),
        reduction_(common_spec(pair), dims, options.keepdims),
        is_reproducible_(options.reproducible) {}

  uint64_t hash() const override { return hash_of("Dot", reduction_); }

  Tensors evaluate(Inputs pair) const override {
    const Tensor left = local_for(pair[0], reduction_.spec());
    const Tensor right = local_for(pair[1], reduction_.spec());
    const Tensor part = expanded(left, reduction_.spec().local_box().shape);
    // A GPU multiplies complex64 as complex128, so this gives the same bits on both devices.
    const DType working = is_reproducible_ ? widest(dtype_) : at_least_single(dtype_);
    const auto products = [&](const Box& slab) {
      return applied(Function::kMultiply, working,
                     {slice_broadcast(left, slab), slice_broadcast(right, slab)});
    };
    if (is_reproducible_ && is_inexact(dtype_))
      return {reduction_.result(reproducible_sum(reduction_, part, dtype_, 1, products), dtype_)};
    const Tensor own = reduction_.own(ReduceOp::kSum, dtype_, part, products);
    return {reduction_.pending_result(ReduceOp::kSum, own, dtype_, dtype_)};
  }

  Tensors defer(Inputs pair, LazyEvaluator& evaluator) const override {
    if (is_reproducible_) return refused(evaluator, "it is reproducible");
    ExpressionGraph& graph = evaluator.graph();
    const auto read = [&](const ShardTensor& x) {
      return graph.broadcast(evaluator.read(x), reduction_.spec());
    };
    const ExpressionId products =
        graph.apply(Function::kMultiply, at_least_single(dtype_), {read(pair[0]), read(pair[1])});
    return {reduction_.defer_result(
        evaluator, reduction_.defer_totals(graph, ReduceOp::kSum, products, dtype_), dtype_)};
  }

  bool saves_input(int input, WantedInputs wanted) const override { return wanted[1 - input]; }

  Tensors vjp(const BackwardContext& context) const override {
    return context.for_each_wanted([&](int input) {
      // The products are still to be summed if the input was broadcast.
      const bool is_broadcast = context.spec_of(input).shape() != reduction_.spec().shape();
      const DType working = is_broadcast ? at_least_single(dtype_) : dtype_;
      return reduction_.repeated(converted_to(context.gradient(), working)) *
             conjugated(context.inputs[1 - input]);
    });
  }

  Tensors jvp(const ForwardContext& context) const override { return multilinear_jvp(context); }

 private:
  DType dtype_;
  Reduction reduction_;
  bool is_reproducible_;
};

}  // namespace

ShardTensor internal::sum_as(const ShardTensor& x, DType dtype, const Dims& dims,
                             const SumOptions& options) {
  return dispatch(Sum(x, dtype, dims, options, /*is_mean=*/false), x);
}

ShardTensor internal::wide_weighted_sum(const ShardTensor& terms, const ShardTensor& weights,
                                        const Operand& divisor) {
  const ShardTensor* variable = divisor.sharded();
  const std::array inputs = {terms, weights, variable != nullptr ? *variable : ShardTensor()};
  const ShardSpec spec = common_spec(std::span(inputs).first(weights.defined() ? 2 : 1));
  const double constant = variable != nullptr ? 1 : divisor.number()->to<double>(operation());
  return dispatch(WideWeightedSum(spec, terms.dtype(), constant), inputs);
}

ShardTensor sum(const ShardTensor& x, const Dims& dims, const SumOptions& options) {
  const OperatorCall call("sum", x);
  return sum_as(x, is_inexact(x.dtype()) ? x.dtype() : widest(x.dtype()), dims, options);
}

ShardTensor mean(const ShardTensor& x, const Dims& dims, const SumOptions& options) {
  const OperatorCall call("mean", x);
  return dispatch(Sum(x, inexact_dtype(x.dtype()), dims, options, /*is_mean=*/true), x);
}

ShardTensor dot(const Operand& a, const Operand& b, const Dims& dims, const SumOptions& options) {
  const std::vector<ShardTensor> pair = on_one_mesh("dot", Operands{a, b});
  const OperatorCall call("dot", pair);
  return dispatch(Dot(pair, dims, options), pair);
}

}  // namespace shardtensor
