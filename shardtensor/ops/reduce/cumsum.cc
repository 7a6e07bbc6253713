#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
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
  const ShardTensor terms = resolved(x);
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
    const Tensor all = aligned(totals, builder.unshard(dim, Replicate()).spec()).local();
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

}  // namespace

ShardTensor cumsum(const ShardTensor& x, int dim) {
  const OperatorCall call("cumsum", x);
  dim = checked_dim(dim, x.ndim());
  return record(running_sums(x, dim, /*is_reversed=*/false), {x}, {},
                [dim](const BackwardContext& from, int) {
                  return running_sums(from.gradient(), dim, /*is_reversed=*/true);
                });
}

ShardTensor cumsum(const ShardTensor& x) {
  const OperatorCall call("cumsum", x);
  return cumsum(flatten(x), 0);
}

}  // namespace shardtensor
