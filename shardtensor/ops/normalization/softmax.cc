#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;
using enum Function;

namespace {

// The exponentials of a tensor, less its largest finite value so that they cannot overflow.
struct Exponentials {
  // With `keeps`, they are left in `values`.
  Exponentials(const ShardTensor& x, const Dims& dims, bool keepdims, bool keeps)
      : reduction(resolved_spec(x), dims, keepdims),
        dtype(real_result_type({&x, 1})),
        working(at_least_single(dtype)) {
    part = aligned(x, reduction.spec()).local();
    shift = reduction.across(ReduceOp::kMax, reduction.own(ReduceOp::kMax, part), x.dtype())
                .astype(working);
    apply(kWhere, working, shift, {applied(kIsFinite, working, {shift}), shift, 0});
    if (keeps) values = allocate(operation(), reduction.spec(), working).local();
    const Tensor own = reduction.own(ReduceOp::kSum, working, part, [&](const Box& slab) {
      Tensor terms = keeps ? values.slice(slab) : Tensor::empty(slab.shape, working, part.device());
      apply(kSubtract, working, terms, {part.slice(slab), slice_broadcast(shift, slab)});
      apply(kExp, working, terms, {terms});
      return terms;
    });
    total = reduction.across(ReduceOp::kSum, own, x.dtype());
  }

  Tensor log_total() const { return applied(kLog, DType::kFloat64, {total}); }

  Reduction reduction;
  DType dtype;
  DType working;
  Tensor part;
  Tensor shift;
  Tensor values;
  Tensor total;
};

ShardTensor total_over(const Reduction& reduction, const ShardTensor& x) {
  return spread_over(sum(x, reduction.dims(), {.keepdims = true}), reduction.spec());
}

}  // namespace

ShardTensor logsumexp(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  const OperatorCall call("logsumexp", x);
  const Exponentials powers(x, dims, options.keepdims, /*keeps=*/false);
  const ShardTensor result = powers.reduction.result(
      applied(kAdd, DType::kFloat64, {powers.log_total(), powers.shift}), powers.dtype);
  return record(result, {x}, {x}, [reduction = powers.reduction](const BackwardContext& from, int) {
    const ShardTensor& terms = from.saved[0];
    return softmax(converted_to(terms, at_least_single(terms.dtype())), reduction.dims()) *
           spread_over(reduction.unreduced(from.gradient()), reduction.spec());
  });
}

ShardTensor softmax(const ShardTensor& x, const Dims& dims) {
  const OperatorCall call("softmax", x);
  const Exponentials powers(x, dims, /*keepdims=*/true, /*keeps=*/true);
  apply(kDivide, powers.working, powers.values,
        {powers.values, powers.total.astype(powers.working)});
  const ShardTensor result = wrap(powers.reduction.spec(), powers.values);
  record(result, {x}, {result}, [reduction = powers.reduction](const BackwardContext& from, int) {
    const ShardTensor weighted = from.gradient() * from.saved[0];
    return weighted - from.saved[0] * total_over(reduction, weighted);
  });
  // A half is rounded only now, since the gradient's difference would magnify that.
  return converted_to(result, powers.dtype);
}

ShardTensor log_softmax(const ShardTensor& x, const Dims& dims) {
  const OperatorCall call("log_softmax", x);
  const Exponentials powers(x, dims, /*keepdims=*/true, /*keeps=*/false);
  const ShardTensor result = from_part(powers.reduction.spec(), powers.working, [&] {
    Tensor values = applied(kSubtract, powers.working, {powers.part, powers.shift});
    apply(kSubtract, powers.working, values, {values, powers.log_total().astype(powers.working)});
    return values;
  });
  record(result, {x}, {result}, [reduction = powers.reduction](const BackwardContext& from, int) {
    return from.gradient() - exp(from.saved[0]) * total_over(reduction, from.gradient());
  });
  return converted_to(result, powers.dtype);
}

}  // namespace shardtensor
