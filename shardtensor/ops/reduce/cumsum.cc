#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Each piece starts from the totals of those before it, or with `is_reversed` after it.
ShardTensor running_sums(const ShardTensor& x, int dim, bool is_reversed) {
  const ShardTensor terms = reduced_if_partial(x);
  const Layout& layout = terms.spec().layout();
  const Tensor& part = terms.local();
  const int64_t pieces = layout.pieces(dim);
  const bool is_member = x.mesh().is_member();
  const auto fresh = [&] {
    return fresh_totals(ReduceOp::kSum, with_extent(part.shape(), dim, is_member ? 1 : 0),
                        x.dtype(), x.device());
  };
  const Tensor start = fresh();
  if (pieces > 1) {
    const Tensor own = fresh();
    reduce_into(ReduceOp::kSum, own, part);
    SpecBuilder builder(terms.spec());
    const ShardTensor totals =
        wrap(builder.resize(dim, pieces, std::vector<int64_t>(pieces, 1)).spec(), own);
    const Tensor all = reshard_if_needed(totals, builder.unshard(dim, Replicate()).spec()).local();
    const int64_t piece = totals.local_box().offset[dim];
    reduce_into(ReduceOp::kSum, start,
                is_reversed ? all.slice(dim, piece + 1, pieces) : all.slice(dim, 0, piece));
  }
  ShardTensor result =
      allocate(operation(), terms.spec(), is_inexact(x.dtype()) ? x.dtype() : widest(x.dtype()));
  const auto oriented = [&](const Tensor& tensor) {
    return is_reversed ? flipped(tensor, dim) : tensor;
  };
  scan(oriented(result.local()), oriented(part), dim, start);
  return result;
}

class CumulativeSum final : public LinearPrimitive {
 public:
  CumulativeSum(int dim, bool is_reversed) : dim_(dim), is_reversed_(is_reversed) {}

  uint64_t hash() const override { return hash_of("CumulativeSum", dim_, is_reversed_); }
  Tensors evaluate(Inputs inputs) const override {
    return {running_sums(inputs[0], dim_, is_reversed_)};
  }
  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(CumulativeSum(dim_, !is_reversed_), context.gradient())};
  }

 private:
  int dim_;
  bool is_reversed_;
};

}  // namespace

ShardTensor cumsum(const ShardTensor& x, int dim) {
  const OperatorCall call("cumsum", x);
  return dispatch(CumulativeSum(checked_dim(dim, x.ndim()), /*is_reversed=*/false), x);
}

ShardTensor cumsum(const ShardTensor& x) {
  const OperatorCall call("cumsum", x);
  return cumsum(flatten(x), 0);
}

}  // namespace shardtensor
