#include <array>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/indexing/element_selection.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// This primitive takes the extreme of its first input and the rows of its second. The third, if it
// is given, says where the first takes part; elsewhere that has the identity. Equal terms share the
// derivative evenly.
class ScatterExtreme final : public Primitive {
 public:
  ScatterExtreme(ReduceOp op, RowSelection selection) : op_(op), selection_(std::move(selection)) {}

  uint64_t hash() const override { return hash_of("ScatterExtreme", op_, selection_.lineage); }

  Tensors evaluate(Inputs inputs) const override {
    return {extreme_of_selected(op_, selection_, inputs[0], inputs[1])};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const Winners winners = winners_among(context.inputs, context.outputs[0]);
    const ShardTensor share = context.gradient() / winners.count;
    return context.for_each_wanted([&](int input) {
      return input == 0 ? where(winners.in_base, share, 0)
                        : where(winners.in_rows, take_selected(selection_, share), 0);
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    const Winners winners = winners_among(context.inputs, context.outputs[0]);
    const Tensors total = sum_over_tangents(context, [&](int input) {
      const ShardTensor& tangent = context.tangents[input];
      return input == 0 ? where(winners.in_base, tangent, 0)
                        : sum_selected(selection_, where(winners.in_rows, tangent, 0));
    });
    return {total[0] / winners.count};
  }

 private:
  struct Winners {
    ShardTensor in_base;
    ShardTensor in_rows;
    ShardTensor count;
  };

  Winners winners_among(Inputs inputs, const ShardTensor& best) const {
    const no_grad guard;
    const DType dtype = at_least_single(real_dtype(best.dtype()));
    ShardTensor in_base = (inputs[0] == best) | isnan(inputs[0]);
    if (inputs.size() > 2) in_base = in_base & inputs[2];
    const ShardTensor in_rows = (take_selected(selection_, best) == inputs[1]) | isnan(inputs[1]);
    return {in_base, in_rows, add_selected(selection_, astype(in_base, dtype), in_rows)};
  }

  ReduceOp op_;
  RowSelection selection_;
};

// Checks the shapes, and returns the index with as many dimensions as the source has.
ShardTensor index_to_scatter_by(const ShardTensor& x, int dim, ShardTensor index,
                                const ShardTensor& source) {
  require_integer_indices("the index", index);
  if (source.ndim() != x.ndim() || with_extent(source.shape(), dim, x.shape()[dim]) != x.shape())
    throw_invalid_argument("the source has to have the extents of x, except along dimension %d",
                           dim);
  if (index.shape() == source.shape()) return index;
  if (index.shape() != Shape{source.shape()[dim]}) {
    throw_invalid_argument("the index has to have the shape %s of the source, or the shape [%d]",
                           to_string(source.shape()), source.shape()[dim]);
  }
  for (int other = 0; other < x.ndim(); ++other) {
    if (other != dim) index = unsqueeze(index, other);
  }
  return index;
}

ShardTensor scatter_extreme(ReduceOp op, const RowSelection& selection, const ShardTensor& x,
                            const ShardTensor& source, bool include_self) {
  const ScatterExtreme primitive(op, selection);
  if (include_self) return dispatch(primitive, std::array{x, source});
  const ShardTensor is_kept = times_selected(selection) == 0;
  return dispatch(primitive,
                  std::array{where(is_kept, x, identity(op, x.dtype())), source, is_kept});
}

ShardTensor scatter_mean(const RowSelection& selection, const ShardTensor& x,
                         const ShardTensor& source, bool include_self) {
  const DType dtype = x.dtype();
  const DType working = is_inexact(dtype) ? at_least_single(dtype) : widest(dtype);
  const ShardTensor arrivals = times_selected(selection);
  const ShardTensor base = converted_to(include_self ? x : where(arrivals == 0, x, 0), working);
  const ShardTensor total = add_selected(selection, base, source);
  const ShardTensor count =
      converted_to(include_self ? arrivals + 1 : maximum(arrivals, 1), real_dtype(working));
  return converted_to(is_inexact(dtype) ? total / count : floor_divide(total, count), dtype);
}

}  // namespace

ShardTensor scatter_reduce(const Operand& x, int dim, const Operand& index, const Operand& source,
                           ScatterOp op, const ScatterOptions& options) {
  const std::vector<ShardTensor> operands =
      on_one_mesh("scatter_reduce", Operands{x, index, source});
  const OperatorCall call("scatter_reduce", operands);
  dim = checked_dim(dim, operands[0].ndim());
  const DType dtype = promote_types(operands[0].dtype(), operands[2].dtype());
  if (op == ScatterOp::kMean && dtype == DType::kBool)
    throw_invalid_argument("bools have no mean of their own dtype; convert them with astype");
  const RowSelection selection =
      select_elements(operands[0], dim,
                      index_to_scatter_by(operands[0], dim, operands[1], operands[2]), operands[2]);
  const ShardTensor base = converted_to(reshard_if_needed(operands[0], selection.source), dtype);
  const ShardTensor terms =
      converted_to(reshard_if_needed(operands[2], without_partial(selection.result)), dtype);
  if (op == ScatterOp::kMean) return scatter_mean(selection, base, terms, options.include_self);
  if (op != ScatterOp::kSum) {
    return scatter_extreme(op == ScatterOp::kMin ? ReduceOp::kMin : ReduceOp::kMax, selection, base,
                           terms, options.include_self);
  }
  return add_selected(
      selection, options.include_self ? base : where(times_selected(selection) == 0, base, false),
      terms);
}

}  // namespace shardtensor
