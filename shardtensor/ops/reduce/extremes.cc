// This file defines products, extremes and the positions of extremes.

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/extreme_positions.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

void require_terms(const Reduction& reduction) {
  if (reduction.count() != 0) return;
  fail_argument("%s: shape %s has no elements to choose from; test for that first", operation(),
                to_string(reduction.spec().shape()));
}

// This primitive finds the least or the greatest term. Equal terms share the derivative evenly.
class Extreme final : public Primitive {
 public:
  Extreme(ReduceOp op, Reduction reduction) : op_(op), reduction_(std::move(reduction)) {}

  uint64_t hash() const override { return hash_of("Extreme", op_, reduction_); }

  Tensors evaluate(Inputs inputs) const override {
    const Tensor part = reshard_if_needed(inputs[0], reduction_.spec()).local();
    return {reduction_.pending_result(op_, reduction_.own(op_, part), part.dtype(), part.dtype())};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    const DType dtype = inputs[0].dtype();
    const ExpressionId totals =
        reduction_.defer_totals(evaluator.graph(), op_, evaluator.read(inputs[0]), dtype);
    return {reduction_.defer_result(evaluator, totals, dtype)};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor is_chosen = chosen(context.inputs[0], context.outputs[0]);
    const ShardTensor share =
        converted_to(context.gradient() / reduction_.sum_of(is_chosen), context.inputs[0].dtype());
    return {where(is_chosen, reduction_.repeated(share), 0)};
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor is_chosen = chosen(context.inputs[0], context.outputs[0]);
    return {reduction_.sum_of(where(is_chosen, context.tangent(), 0)) /
            reduction_.sum_of(is_chosen)};
  }

 private:
  ShardTensor chosen(const ShardTensor& x, const ShardTensor& result) const {
    const no_grad guard;
    const ShardTensor terms = reshard_if_needed(x, reduction_.spec());
    return (terms == reduction_.repeated(result)) | isnan(terms);
  }

  ReduceOp op_;
  Reduction reduction_;
};

// Each rank finds the first position of its own extreme, and the lowest of those that have the
// overall extreme wins. Ranks may take either of the two ways below, which send the same messages.
class PositionOfExtreme final : public Primitive {
 public:
  PositionOfExtreme(ReduceOp op, Reduction reduction) : op_(op), reduction_(std::move(reduction)) {}

  uint64_t hash() const override { return hash_of("PositionOfExtreme", op_, reduction_); }

  Tensors evaluate(Inputs inputs) const override {
    const Tensor part = reshard_if_needed(inputs[0], reduction_.spec()).local();
    Tensor own = by_one_pass(part);
    if (!own.defined()) own = by_matching(part);
    return {reduction_.result(reduction_.across(ReduceOp::kMin, own, part.dtype()), DType::kInt64)};
  }

 private:
  // Returns how far a position moves with one step along each dimension.
  Shape position_steps() const {
    const Shape& shape = reduction_.spec().shape();
    Shape steps = Shape::filled(shape.size(), 0);
    int64_t step = reduction_.count();
    for (const int dim : reduction_.dims()) steps[dim] = step /= shape[dim];
    return steps;
  }

  // Returns where `values` are the overall extreme, which a NaN always is.
  static Tensor matches(const Tensor& values, const Tensor& best) {
    using enum Function;
    Tensor flags = applied(kEqual, values.dtype(), {values, best});
    if (is_inexact(values.dtype()))
      apply(kOr, DType::kBool, flags, {flags, applied(kIsNan, values.dtype(), {values})});
    return flags;
  }

  // These two return this rank's positions, with the largest integer where it lacks the extreme.

  // The result is undefined unless each result's terms are a run of positions, and there is a
  // kernel.
  Tensor by_one_pass(const Tensor& part) const {
    const std::vector<int>& dims = reduction_.dims();
    if (dims.empty() || dims.back() - dims.front() >= std::ssize(dims)) return {};
    const Layout& layout = reduction_.spec().layout();
    for (int dim = dims.front() + 1; dim <= dims.back(); ++dim) {
      if (layout.pieces(dim) > 1) return {};
    }
    Tensor own = reduction_.no_totals(ReduceOp::kMin, DType::kInt64);
    if (!find_extremes(op_, own, part, dims.front(), dims.back() + 1)) return {};
    if (!reduction_.is_spread()) return own;
    const Tensor own_best = reduction_.own(op_, part);
    const Tensor best = reduction_.across(op_, own_best, part.dtype());
    if (part.numel() == 0) return own;
    const int64_t origin = internal::dot(position_steps(), reduction_.spec().local_box().offset);
    apply(Function::kAdd, DType::kInt64, own, {own, origin});
    apply(Function::kWhere, DType::kInt64, own, {matches(own_best, best), own, INT64_MAX});
    return own;
  }

  Tensor by_matching(const Tensor& part) const {
    const DType dtype = part.dtype();
    const Tensor best = reduction_.across(op_, reduction_.own(op_, part), dtype).astype(dtype);
    const Shape steps = position_steps();
    const int64_t origin = internal::dot(steps, reduction_.spec().local_box().offset);
    return reduction_.own(ReduceOp::kMin, DType::kInt64, part, [&](const Box& slab) {
      const Tensor is_best = matches(part.slice(slab), slice_broadcast(best, slab));
      const Tensor places =
          indices(slab.shape, origin + internal::dot(slab.offset, steps), steps, part.device());
      apply(Function::kWhere, DType::kInt64, places, {is_best, places, INT64_MAX});
      return places;
    });
  }

  ReduceOp op_;
  Reduction reduction_;
};

// Returns, for each index along `dim`, the product of the others. It multiplies the two halves
// together and recurses. Nothing is divided, so all its derivatives are right where a term is 0.
ShardTensor product_of_others(const ShardTensor& x, int dim) {
  const int64_t extent = x.shape()[dim];
  if (extent <= 1) return full(resolved_spec(x), 1, x.dtype());
  PerDimension<int64_t> width;
  width.resize(x.ndim(), 0);
  width[dim].after = extent % 2;
  const ShardTensor even = extent % 2 == 0 ? x : pad(x, width, Constant(1));
  const int64_t half = ceil_div(extent, 2);
  const ShardTensor first = slice(even, dim, 0, half);
  const ShardTensor second = slice(even, dim, half, 2 * half);
  const ShardTensor of_other_pairs = product_of_others(first * second, dim);
  return slice(concatenate({of_other_pairs * second, of_other_pairs * first}, dim), dim, 0, extent);
}

class ProductOfTerms final : public Primitive {
 public:
  explicit ProductOfTerms(Reduction reduction) : reduction_(std::move(reduction)) {}

  uint64_t hash() const override { return hash_of("ProductOfTerms", reduction_); }

  // The result is never Partial, because its terms could overflow the dtype although their product
  // does not.
  Tensors evaluate(Inputs inputs) const override {
    const DType dtype = inputs[0].dtype();
    const Tensor total = wide_product(reshard_if_needed(inputs[0], reduction_.spec()).local());
    return {reduction_.result(total, is_inexact(dtype) ? dtype : widest(dtype))};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& x = context.inputs[0];
    const ShardTensor others = context.is_differentiated
                                   ? others_by_multiplying(x)
                                   : run_gradient_kernels(context, [&]() -> Tensors {
                                       return {others_by_dividing(x)};
                                     })[0];
    return {reduction_.repeated(context.gradient()) * conjugated(others)};
  }

  Tensors jvp(const ForwardContext& context) const override {
    return {reduction_.sum_of(context.tangent() * others_by_multiplying(context.inputs[0]))};
  }

 private:
  Tensor wide_product(const Tensor& part) const {
    return reduction_.across(ReduceOp::kProduct, reduction_.own(ReduceOp::kProduct, part),
                             part.dtype());
  }

  // These two give, for each term, the product of the other terms.

  ShardTensor others_by_multiplying(const ShardTensor& x) const {
    ShardTensor rest = astype(x, widest(x.dtype()));
    ShardTensor others = full(reduction_.spec(), 1, rest.dtype());
    for (const int dim : reduction_.dims()) {
      others = others * product_of_others(rest, dim);
      if (dim != reduction_.dims().back()) rest = prod(rest, dim, {.keepdims = true});
    }
    return others;
  }

  ShardTensor others_by_dividing(const ShardTensor& x) const {
    const ShardTensor terms = reshard_if_needed(x, reduction_.spec());
    const ShardTensor is_zero = terms == 0;
    const ShardTensor rest = where(is_zero, 1, terms);
    const ShardTensor flags =
        where(is_zero, 1, zeros(replicated_spec(terms.mesh(), {}), DType::kFloat32));
    const ShardTensor other_zeros = reduction_.repeated(reduction_.sum_of(flags)) > flags;
    // The whole product stays in 64 bits, as it may not fit where that of the others does.
    const Tensor total = wide_product(rest.local());
    const ShardTensor quotients =
        allocate(operation(), terms.spec(), at_least_single(terms.dtype()));
    apply(Function::kDivide, total.dtype(), quotients.local(), {total, rest.local()});
    return where(other_zeros, 0, quotients, quotients);
  }

  Reduction reduction_;
};

Reduction reduction_with_terms(const ShardTensor& x, const Dims& dims,
                               const ReduceOptions& options) {
  Reduction reduction(resolved_spec(x), dims, options.keepdims);
  require_terms(reduction);
  return reduction;
}

ShardTensor extreme(const char* name, ReduceOp op, const ShardTensor& x, const Dims& dims,
                    const ReduceOptions& options) {
  const OperatorCall call(name, x);
  return dispatch(Extreme(op, reduction_with_terms(x, dims, options)), x);
}

ShardTensor truth(const char* name, ReduceOp op, const ShardTensor& x, const Dims& dims,
                  const ReduceOptions& options) {
  const OperatorCall call(name, x);
  const ShardTensor bools = converted_to(x, DType::kBool);
  return dispatch(Extreme(op, Reduction(resolved_spec(bools), dims, options.keepdims)), bools);
}

ShardTensor position(const char* name, ReduceOp op, const ShardTensor& x, const Dims& dims,
                     const ReduceOptions& options) {
  const OperatorCall call(name, x);
  return dispatch(PositionOfExtreme(op, reduction_with_terms(x, dims, options)), x);
}

}  // namespace

ShardTensor prod(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  const OperatorCall call("prod", x);
  return dispatch(ProductOfTerms(Reduction(resolved_spec(x), dims, options.keepdims)), x);
}

ShardTensor min(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  return extreme("min", ReduceOp::kMin, x, dims, options);
}

ShardTensor max(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  return extreme("max", ReduceOp::kMax, x, dims, options);
}

ShardTensor any(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  return truth("any", ReduceOp::kMax, x, dims, options);
}

ShardTensor all(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  return truth("all", ReduceOp::kMin, x, dims, options);
}

ShardTensor argmin(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  return position("argmin", ReduceOp::kMin, x, dims, options);
}

ShardTensor argmax(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  return position("argmax", ReduceOp::kMax, x, dims, options);
}

}  // namespace shardtensor
