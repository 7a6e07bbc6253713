// This file defines variances and norms.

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

// Returns the sums, over all ranks, of the squared distances from `centre`, or from 0 if that is
// undefined.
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

// Holds the means and the sums of squared deviations. They take two passes, since a sum of squares
// about 0 would cancel.
struct SquaredDeviations {
  SquaredDeviations(const Reduction& reduction, const Tensor& part) {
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
  // underflow. So the value that this returns is small only where the squares may have underflowed.
  Tensor extent() const {
    return applied(kAdd, kWide,
                   {squares, applied(kMultiply, kWide, {magnitudes_of(centre), kOverflowFactor})});
  }

  Tensor centre;
  Tensor squares;
};

// Returns the tangent of a real result, from the `gradient` of that result with respect to its
// terms.
ShardTensor tangent_from_gradient(const Reduction& reduction, const ShardTensor& gradient,
                                  const ShardTensor& tangent) {
  const ShardTensor terms = conjugated(gradient) * tangent;
  return reduction.sum_of(is_complex(terms.dtype()) ? real(terms) : terms);
}

// This primitive computes a variance or its root. If a gradient is needed, it also returns the mean
// and the unrounded result.
class Variance final : public Primitive {
 public:
  Variance(const ShardTensor& x, const Dims& dims, const VarianceOptions& options, bool is_root)
      : reduction_(resolved_spec(x), dims, options.keepdims),
        divisor_(std::max(static_cast<double>(reduction_.count()) - options.ddof, 0.0)),
        is_root_(is_root),
        has_residuals_(needs_gradient(x)) {}

  uint64_t hash() const override { return hash_of("Variance", reduction_, divisor_, is_root_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& x = inputs[0];
    const DType dtype = real_dtype(inexact_dtype(x.dtype()));
    const Tensor part = reshard_if_needed(x, reduction_.spec()).local();
    SquaredDeviations deviations(reduction_, part);
    // A variance whose squares underflow does so itself.
    const double least = is_root_ ? kLeastSafeTotal : 0;
    Tensor factors;
    if (has_range_of_double(x.dtype()) &&
        reduction_.holds_anywhere(!are_in_range(deviations.squares, least) &&
                                  !are_in_range(deviations.extent(), least)) &&
        is_worth_rescaling(reduction_, deviations.extent(), part)) {
      factors = rescaling_factors(deviations.extent(), least);
      deviations = SquaredDeviations(reduction_, rescaled(part, factors));
      deviations.centre = unscaled(deviations.centre, factors);
    }
    Tensor values = applied(kDivide, kWide, {deviations.squares, divisor_});
    if (is_root_) apply(kSqrt, kWide, values, {values});
    if (factors.defined())
      values = unscaled(is_root_ ? values : unscaled(values, factors), factors);
    const ShardTensor result = reduction_.result(values, dtype);
    if (!has_residuals_) return {result};
    return {
        result, reduction_.result(deviations.centre, deviations.centre.dtype()),
        is_root_ && is_half(dtype) ? reduction_.result(values, DType::kFloat32) : ShardTensor()};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return is_root_; }
  int residual_count() const override { return has_residuals_ ? 2 : 0; }

  Tensors vjp(const BackwardContext& context) const override {
    if (!context.is_differentiated)
      return run_gradient_kernels(context, [&]() -> Tensors { return {fused_gradient(context)}; });
    return {reduction_.repeated(context.gradient()) *
            derivative(context.inputs[0], context.outputs[0])};
  }

  Tensors jvp(const ForwardContext& context) const override {
    return {tangent_from_gradient(reduction_, derivative(context.inputs[0], context.outputs[0]),
                                  context.tangent())};
  }

 private:
  ShardTensor derivative(const ShardTensor& x, const ShardTensor& result) const {
    const ShardTensor terms =
        converted_to(reshard_if_needed(x, reduction_.spec()), widest(x.dtype()));
    const ShardTensor deviations =
        terms - reduction_.repeated(reduction_.sum_of(terms) / reduction_.count());
    if (!is_root_) return deviations * (2 / divisor_);
    const ShardTensor root = converted_to(result, kWide);
    const ShardTensor is_flat = root == 0;
    return deviations *
           reduction_.repeated(where(is_flat, 0, 1 / (divisor_ * where(is_flat, 1, root))));
  }

  ShardTensor fused_gradient(const BackwardContext& context) const {
    const ShardSpec& spec = reduction_.spec();
    const Tensor terms = reshard_if_needed(context.inputs[0], spec).local();
    const DType working = at_least_single(terms.dtype());
    const auto own = [&](const ShardTensor& totals) {
      return local_for(reduction_.unreduced(totals), spec);
    };
    const Tensor scale =
        applied(kMultiply, kWide, {own(context.gradient()), (is_root_ ? 1 : 2) / divisor_});
    if (is_root_) {
      const Tensor root = own(context.outputs[context.outputs[2].defined() ? 2 : 0]);
      apply(kDivide, kWide, scale, {scale, root});
      apply(kGate, kWide, scale, {root, scale});
    }
    // The mean is taken off in two steps, since its rounding may be as large as the deviations.
    const Tensor centre = own(context.outputs[1]);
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

  Reduction reduction_;
  double divisor_;
  bool is_root_;
  bool has_residuals_;
};

// Returns the sums, over all ranks, of the magnitudes to the power `ord`.
Tensor sums_of_powers(const Reduction& reduction, const Tensor& part, double ord) {
  if (ord == 2) return sums_of_squares(reduction, part, {});
  const Tensor own = reduction.own(ReduceOp::kSum, kWide, part, [&](const Box& slab) {
    const Tensor sizes = magnitudes_of(part.slice(slab));
    return ord == 1 ? sizes : applied(kPow, kWide, {sizes, ord});
  });
  return reduction.across(ReduceOp::kSum, own, part.dtype());
}

// Returns the norms for a finite order other than 0.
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

// This primitive computes a norm of a finite order other than 0. For 16-bit floats it also returns
// the float32 result, for the gradient.
class VectorNorm final : public Primitive {
 public:
  VectorNorm(Reduction reduction, double ord, DType dtype)
      : reduction_(std::move(reduction)), ord_(ord), dtype_(dtype) {}

  uint64_t hash() const override { return hash_of("VectorNorm", reduction_, ord_, dtype_); }

  Tensors evaluate(Inputs inputs) const override {
    const Tensor values =
        norms_of(reduction_, reshard_if_needed(inputs[0], reduction_.spec()).local(), ord_);
    Tensors results = {reduction_.result(values, dtype_)};
    if (is_half(dtype_)) results.push_back(reduction_.result(values, DType::kFloat32));
    return results;
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }
  int residual_count() const override { return is_half(dtype_) ? 1 : 0; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor terms = reshard_if_needed(context.inputs[0], reduction_.spec());
    const ShardTensor gradient = reduction_.repeated(context.gradient());
    if (context.is_differentiated) return {gradient * safe_derivative(terms, context.outputs[0])};
    return {where(terms == 0, 0, gradient * derivative(terms, context.outputs.back()))};
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor terms = reshard_if_needed(context.inputs[0], reduction_.spec());
    return {tangent_from_gradient(reduction_, safe_derivative(terms, context.outputs[0]),
                                  context.tangent())};
  }

 private:
  ShardTensor derivative(const ShardTensor& terms, const ShardTensor& result) const {
    const ShardTensor length = reduction_.repeated(result);
    return ord_ == 2 ? terms / length : sign(terms) * pow(abs(terms) / length, ord_ - 1);
  }

  // Returns a derivative that is 0 where a term is 0, and has no NaN in its own derivatives. For
  // an even order, those are not all 0 there, so it avoids the kink of `abs`.
  ShardTensor safe_derivative(const ShardTensor& terms, const ShardTensor& result) const {
    const ShardTensor is_zero_length = result == 0;
    const ShardTensor length =
        converted_to(where(is_zero_length, 1, result), at_least_single(dtype_));
    const bool is_even = ord_ > 0 && std::fmod(ord_, 2) == 0;
    const ShardTensor is_flat = is_even ? reduction_.repeated(is_zero_length) : terms == 0;
    const ShardTensor safe_terms = where(is_flat, 1, terms);
    if (!is_even || ord_ == 2) return where(is_flat, 0, derivative(safe_terms, length));
    const ShardTensor ratio = safe_terms / reduction_.repeated(length);
    return where(is_flat, 0, ratio * pow(real(ratio * conjugated(ratio)), ord_ / 2 - 1));
  }

  Reduction reduction_;
  double ord_;
  DType dtype_;
};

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
  return dispatch(VectorNorm(reduction, std::isinf(ord) ? 1 : ord, dtype), x);
}

}  // namespace

ShardTensor var(const ShardTensor& x, const Dims& dims, const VarianceOptions& options) {
  const OperatorCall call("var", x);
  return dispatch(Variance(x, dims, options, /*is_root=*/false), x);
}

ShardTensor std(const ShardTensor& x, const Dims& dims, const VarianceOptions& options) {
  const OperatorCall call("std", x);
  return dispatch(Variance(x, dims, options, /*is_root=*/true), x);
}

ShardTensor norm(const ShardTensor& x, const Dims& dims, const NormOptions& options) {
  const OperatorCall call("norm", x);
  return norm_as(x, real_dtype(inexact_dtype(x.dtype())), dims, options);
}

ShardTensor internal::wide_norm(const ShardTensor& x, double ord) {
  return norm_as(x, kWide, {}, {.ord = ord});
}

}  // namespace shardtensor
