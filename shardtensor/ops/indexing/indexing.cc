#include "shardtensor/ops/indexing.h"

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing/element_selection.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/row_selection.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Lists where this rank's shard of a one-dimensional mask is true, and counts the true entries of
// every shard.
struct TrueEntries {
  explicit TrueEntries(const ShardTensor& mask)
      : rows(true_positions(mask.local())),
        lengths(gather_by_piece<int64_t>(mask.spec(), 0, rows.numel())) {
    for (const int64_t length : lengths) total += length;
  }

  Tensor rows;
  std::vector<int64_t> lengths;
  int64_t total = 0;
};

void require_bools(const ShardTensor& mask) {
  if (mask.dtype() != DType::kBool) throw_invalid_argument("the mask has to be of bools");
}

}  // namespace

ShardTensor index_select(const Operand& x, int dim, const Operand& index) {
  const std::vector<ShardTensor> operands = on_one_mesh("index_select", Operands{x, index});
  const OperatorCall call("index_select", operands);
  const ShardTensor& values = operands[0];
  dim = checked_dim(dim, values.ndim());
  return call.in_place_of_subscript(
      take_selected(select_by_index(resolved_spec(values), dim, operands[1]), values));
}

ShardTensor index_add(const Operand& x, int dim, const Operand& index, const Operand& source,
                      const ShardTensor& out) {
  std::vector<ShardTensor> operands = on_one_mesh("index_add", Operands{x, index, source});
  if (out.defined()) operands.push_back(out);
  const OperatorCall call("index_add", operands);
  const ShardTensor& base = operands[0];
  dim = checked_dim(dim, base.ndim());
  return add_selected(select_by_index(resolved_spec(base), dim, operands[1], operands[2]), base,
                      operands[2], out);
}

ShardTensor take_along_axis(const Operand& x, const Operand& indices, int dim) {
  const std::vector<ShardTensor> operands = on_one_mesh("take_along_axis", Operands{x, indices});
  const OperatorCall call("take_along_axis", operands);
  const ShardTensor& values = operands[0];
  const ShardTensor& index = operands[1];
  dim = checked_dim(dim, values.ndim());
  require_integer_indices("the indices", index);
  if (index.ndim() != values.ndim())
    throw_invalid_argument("the indices need as many dimensions as x; add some with unsqueeze");
  for (int other = 0; other < values.ndim(); ++other) {
    const int64_t own = values.shape()[other];
    const int64_t asked = index.shape()[other];
    if (other != dim && own != asked && own != 1 && asked != 1)
      throw_invalid_argument("x and the indices have to broadcast along dimension %d", other);
  }
  const ShardTensor taken = take_selected(select_elements(values, dim, index), values);
  return call.in_place_of_subscript(replicated_if_single(taken));
}

ShardTensor compress(const Operand& mask, const Operand& x, int dim) {
  const std::vector<ShardTensor> operands = on_one_mesh("compress", Operands{mask, x});
  const OperatorCall call("compress", operands);
  const ShardTensor& values = operands[1];
  dim = checked_dim(dim, values.ndim());
  require_bools(operands[0]);
  if (operands[0].shape() != Shape{values.shape()[dim]})
    throw_invalid_argument("the mask has to have the shape [%d]", values.shape()[dim]);
  const ShardSpec source = resolved_spec(values);
  const TrueEntries selected(reshard_if_needed(operands[0], list_spec(source, dim)));
  const auto routes = std::make_shared<RowRoutes>(RowMap(selected.rows));
  const ShardSpec result = SpecBuilder(source).resize(dim, selected.total, selected.lengths).spec();
  return call.in_place_of_subscript(take_selected({.source = source,
                                                   .result = result,
                                                   .dim = dim,
                                                   .routes = routes,
                                                   .lineage = lineage_of(operands[0])},
                                                  values));
}

ShardTensor masked_select(const Operand& x, const Operand& mask) {
  const std::vector<ShardTensor> operands = on_one_mesh("masked_select", Operands{x, mask});
  const OperatorCall call("masked_select", operands);
  require_bools(operands[1]);
  const Shape shape = common_spec(operands).shape();
  const ShardTensor values =
      operands[0].shape() == shape ? operands[0] : broadcast_to(operands[0], shape);
  const ShardSpec source =
      shape.numel() <= 1 ? replicated_spec(values.mesh(), shape) : resolved_spec(values);
  const Layout& layout = source.layout();
  const ShardTensor flat = flatten(expand_to(operands[1], source));
  const TrueEntries selected(flat);
  // Unless just the first dimension is cut, a rank's elements are not those of its part of `flat`.
  std::vector<int> axes;
  for (int axis = 0; axis < layout.topology().axes(); ++axis) {
    if (source.placements()[axis].is_shard() && layout.topology().shape()[axis] > 1)
      axes.push_back(axis);
  }
  if (!axes.empty() && shape[0] > 1 && axes == cutting_axes(layout, 0)) axes.clear();
  std::shared_ptr<const RowRoutes> routes;
  if (axes.empty()) {
    routes = std::make_shared<RowRoutes>(RowMap(selected.rows));
  } else {
    const int64_t origin = flat.local_box().offset[0];
    std::vector<RowAddress> wanted;
    wanted.reserve(selected.rows.numel());
    for (const int64_t row : selected.rows.to_vector<int64_t>())
      wanted.push_back(element_address(layout, axes, origin + row));
    routes = std::make_shared<RowRoutes>(values.mesh(), axes, wanted, layout.fingerprint());
  }
  const ShardSpec result =
      SpecBuilder(flat.spec()).resize(0, selected.total, selected.lengths).spec();
  return call.in_place_of_subscript(take_selected({.source = source,
                                                   .result = result,
                                                   .dim = std::nullopt,
                                                   .routes = routes,
                                                   .lineage = lineage_of(operands[1])},
                                                  values));
}

}  // namespace shardtensor
