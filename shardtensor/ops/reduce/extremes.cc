// Products, extremes and their positions.

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;

namespace {

void require_terms(const Reduction& reduction) {
  if (reduction.count() != 0) return;
  fail_argument("%s: shape %s has no elements to choose from; test for that first", operation(),
                to_string(reduction.spec().shape()));
}

ShardTensor reduced(ReduceOp op, const Reduction& reduction, const ShardTensor& x, DType dtype) {
  return reduction.pending_result(op, reduction.own(op, aligned(x, reduction.spec()).local()),
                                  dtype, x.dtype());
}

ShardTensor extreme(const char* name, ReduceOp op, const ShardTensor& x, const Dims& dims,
                    const ReduceOptions& options) {
  const OperatorCall call(name, x);
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  require_terms(reduction);
  const ShardTensor result = reduced(op, reduction, x, x.dtype());
  return record(result, {x}, {x, result}, [=](const BackwardContext& from, int) {
    const ShardTensor terms = aligned(from.saved[0], reduction.spec());
    const ShardTensor is_chosen =
        (terms == spread_over(reduction.unreduced(from.saved[1]), terms.spec())) | isnan(terms);
    const ShardTensor ties = sum(is_chosen, reduction.dims(), {.keepdims = true});
    const ShardTensor share =
        converted_to(reduction.unreduced(from.gradient()) / ties, terms.dtype());
    return where(is_chosen, spread_over(share, terms.spec()), 0);
  });
}

ShardTensor truth(const char* name, ReduceOp op, const ShardTensor& x, const Dims& dims,
                  const ReduceOptions& options) {
  const OperatorCall call(name, x);
  const ShardTensor bools = converted_to(x, DType::kBool);
  return reduced(op, Reduction(resolved_spec(bools), dims, options.keepdims), bools, DType::kBool);
}

// The extreme is found first, and then the lowest position that has it.
ShardTensor position(const char* name, ReduceOp op, const ShardTensor& x, const Dims& dims,
                     const ReduceOptions& options) {
  using enum Function;
  const OperatorCall call(name, x);
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  require_terms(reduction);
  const DType dtype = x.dtype();
  const Tensor part = aligned(x, reduction.spec()).local();
  const Tensor best = reduction.across(op, reduction.own(op, part), dtype).astype(dtype);

  Shape steps = Shape::filled(x.ndim(), 0);
  int64_t step = reduction.count();
  for (const int dim : reduction.dims()) steps[dim] = step /= x.shape()[dim];
  const int64_t origin = internal::dot(steps, reduction.spec().local_box().offset);
  const Tensor own = reduction.own(ReduceOp::kMin, DType::kInt64, part, [&](const Box& slab) {
    const Tensor terms = part.slice(slab);
    const Tensor matches = applied(kEqual, dtype, {terms, slice_broadcast(best, slab)});
    if (is_inexact(dtype))
      apply(kOr, DType::kBool, matches, {matches, applied(kIsNan, dtype, {terms})});
    const Tensor places =
        indices(slab.shape, origin + internal::dot(slab.offset, steps), steps, part.device());
    apply(kWhere, DType::kInt64, places, {matches, places, INT64_MAX});
    return places;
  });
  return reduction.result(reduction.across(ReduceOp::kMin, own, dtype), DType::kInt64);
}

}  // namespace

ShardTensor prod(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  const OperatorCall call("prod", x);
  const Reduction reduction(resolved_spec(x), dims, options.keepdims);
  // Left pending, terms could overflow the dtype although their product does not.
  const Tensor own = reduction.own(ReduceOp::kProduct, aligned(x, reduction.spec()).local());
  const ShardTensor result =
      reduction.result(reduction.across(ReduceOp::kProduct, own, x.dtype()),
                       is_inexact(x.dtype()) ? x.dtype() : widest(x.dtype()));
  // The product of the other terms, where dividing by a 0 would not give it.
  return record(result, {x}, {x}, [=](const BackwardContext& from, int) {
    const ShardTensor terms = aligned(from.saved[0], reduction.spec());
    const auto spread = [&](const ShardTensor& totals) {
      return spread_over(totals, terms.spec());
    };
    const ShardTensor is_zero = terms == 0;
    const ShardTensor rest = where(is_zero, 1, terms);
    const ShardTensor flags =
        where(is_zero, 1, zeros(replicated_spec(terms.mesh(), {}), DType::kFloat32));
    const ShardTensor other_zeros =
        spread(sum(flags, reduction.dims(), {.keepdims = true})) > flags;
    // The whole product stays in 64 bits, as it may not fit where that of the others does.
    const Tensor total = reduction.across(
        ReduceOp::kProduct, reduction.own(ReduceOp::kProduct, rest.local()), terms.dtype());
    const ShardTensor quotients =
        allocate(operation(), terms.spec(), at_least_single(terms.dtype()));
    apply(Function::kDivide, total.dtype(), quotients.local(), {total, rest.local()});
    where(other_zeros, 0, quotients, quotients);
    return multiply(spread(reduction.unreduced(from.gradient())), conjugated(quotients), quotients);
  });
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
