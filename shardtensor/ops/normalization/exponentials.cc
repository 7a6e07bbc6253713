#include "shardtensor/ops/normalization/exponentials.h"

#include "shardtensor/core/align.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {

Exponentials::Exponentials(const ShardTensor& x, const Reduction& reduction, bool keeps)
    : working(at_least_single(real_result_type({&x, 1}))) {
  using enum Function;
  part = reshard_if_needed(x, reduction.spec()).local();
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

Tensor Exponentials::log_total() const { return applied(Function::kLog, kWide, {total}); }

}  // namespace shardtensor::internal
