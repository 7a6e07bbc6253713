#include "shardtensor/ops/indexing.h"

#include <algorithm>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing/row_routes.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

using Addresses = std::vector<RowRoutes::Address>;

// Describes how the rows of a tensor under `source` make up one under `result`.
struct Selection {
  ShardSpec source;
  ShardSpec result;
  // The dimension is unset if the rows are the source's elements, in row-major order.
  std::optional<int> dim;
  std::shared_ptr<const RowRoutes> routes;
  bool may_repeat_rows = false;
  // This is the lineage of the indices or the mask.
  uint64_t lineage = 0;

  Tensor rows_of(const Tensor& part) const { return dim ? part : reshaped(part, {part.numel()}); }
};

// This primitive takes the selected rows of a tensor, or with `is_adjoint` adds rows to their
// places in zeros.
class SelectRows final : public LinearPrimitive {
 public:
  SelectRows(Selection selection, bool is_adjoint)
      : selection_(std::move(selection)), is_adjoint_(is_adjoint) {}

  uint64_t hash() const override {
    return hash_of("SelectRows", selection_.dim, selection_.lineage, is_adjoint_);
  }
  Tensors evaluate(Inputs inputs) const override {
    return {is_adjoint_ ? put(inputs[0]) : take(inputs[0])};
  }
  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(SelectRows(selection_, !is_adjoint_), context.gradient())};
  }

 private:
  int row_dim() const { return selection_.dim.value_or(0); }

  ShardTensor take(const ShardTensor& x) const {
    const Tensor part = reshard_if_needed(x, selection_.source).local();
    ShardTensor taken = allocate(operation(), selection_.result, x.dtype());
    if (x.mesh().is_member())
      selection_.routes->fetch(taken.local(), selection_.rows_of(part), row_dim());
    return taken;
  }

  // Replicas of the source that have different rows to add hold terms of the outcome. Sums of
  // halves run in float32, and stay so while they are pending.
  ShardTensor put(const ShardTensor& rows) const {
    const DType working = selection_.may_repeat_rows ? at_least_single(rows.dtype()) : rows.dtype();
    const Tensor part = as_dtype(reshard_if_needed(rows, selection_.result).local(), working);
    const ShardSpec spec = summed_over(selection_.source, selection_.result);
    ShardTensor total = zeros(spec, pending_terms(spec.layout()) > 1 ? working : rows.dtype());
    if (rows.mesh().is_member())
      selection_.routes->sum_into(selection_.rows_of(total.local()), part, row_dim());
    return total;
  }

  Selection selection_;
  bool is_adjoint_;
};

ShardTensor take_selected(Selection selection, const ShardTensor& x) {
  return dispatch(SelectRows(std::move(selection), /*is_adjoint=*/false), x);
}

// Returns the spec of a list with an entry for each index along `dim`.
ShardSpec list_spec(const ShardSpec& spec, int dim) {
  SpecBuilder builder(spec);
  for (const int other : builder.dims_but(dim)) builder.unshard(other, Replicate());
  return builder.rearrange({dim}).spec();
}

// Returns this rank's indices, counted from the start. One that is out of range throws on all
// members.
std::vector<int64_t> checked_indices(const ShardTensor& index, int64_t extent) {
  const MeshState& mesh = index.mesh().state();
  if (!mesh.coordinate) return {};
  std::vector<int64_t> values =
      index.local().to(Device::cpu()).astype(DType::kInt64).to_vector<int64_t>();
  const bool is_unsigned = kind_of(index.dtype()) == Kind::kUnsigned;
  const auto is_bad = [&](int64_t value) {
    return value >= extent || value < (is_unsigned ? 0 : -extent);
  };
  const auto found = std::ranges::find_if(values, is_bad);
  std::vector<std::array<int64_t, 2>> bad_indices = {
      {found != values.end(), found != values.end() ? *found : 0}};
  if (index.spec().layout().pieces(0) > 1)
    bad_indices = gather_values(*mesh.cpu_members(), operation(), bad_indices[0]);
  for (const auto& [is_found, value] : bad_indices) {
    if (is_found != 0)
      throw_invalid_argument(
          "the index %s is out of range for the extent %d",
          to_string(is_unsigned ? Scalar(static_cast<uint64_t>(value)) : Scalar(value)), extent);
  }
  for (int64_t& value : values) value += value < 0 ? extent : 0;
  return values;
}

// An axis that replicates `x` shares out the work if it shards the index or the `updates`, unless
// summing the replicas would then cost more than sending all the updates.
Selection select_by_index(const ShardTensor& x, int dim, const ShardTensor& index,
                          const ShardTensor& updates = {}) {
  if (index.ndim() != 1 || is_inexact(index.dtype()) || index.dtype() == DType::kBool)
    throw_invalid_argument("the index has to be one-dimensional, and of an integer dtype");
  const ShardSpec source = resolved_spec(x);
  const Layout& layout = source.layout();
  SpecBuilder builder(source);
  builder.resize(dim, index.shape()[0]);
  if (updates.defined() && updates.shape() != builder.shape)
    throw_invalid_argument("the source has to have the shape %s", to_string(builder.shape));
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    const bool is_cut = index.placements()[axis].is_shard() ||
                        (updates.defined() && updates.placements()[axis] == Shard(dim));
    const bool is_worth_it = !updates.defined() || updates.shape().numel() > 2 * x.shape().numel();
    if (builder.placements[axis].is_replicate() && is_cut && is_worth_it)
      builder.placements[axis] = Shard(dim);
  }
  const std::vector<int> axes = cutting_axes(builder.spec().layout(), dim);
  if (cutting_axes(index.spec().layout(), 0) == axes)
    builder.lengths[dim] = index.spec().layout().piece_lengths(0);
  if (updates.defined() && cutting_axes(updates.spec().layout(), dim) == axes)
    builder.lengths[dim] = updates.spec().layout().piece_lengths(dim);
  const ShardSpec result = builder.spec();

  if (layout.pieces(dim) > 1)
    permit_communication(
        [&] { return "exchange rows along the sharded dimension " + std::to_string(dim); });
  const LineageScope scope(&x.mesh().state(), lineage_of(index));
  Addresses wanted;
  for (const int64_t row :
       checked_indices(reshard_if_needed(index, list_spec(result, dim)), x.shape()[dim])) {
    const int64_t piece = layout.piece_holding(dim, row);
    wanted.push_back({piece, row - layout.cut_points(dim)[piece]});
  }
  return {source,
          result,
          dim,
          std::make_shared<RowRoutes>(
              x.mesh(), cutting_axes(layout, dim), wanted,
              Fingerprint(layout.fingerprint()).add(result.layout().fingerprint())),
          /*may_repeat_rows=*/true,
          lineage_of(index)};
}

// Lists where this rank's shard of a one-dimensional mask is true, and counts the true entries of
// every shard.
struct TrueEntries {
  explicit TrueEntries(const ShardTensor& mask) {
    const Tensor values =
        mask.device().is_cpu() ? contiguous(mask.local()) : mask.local().to(Device::cpu());
    const auto* is_true = values.elements<bool>();
    for (int64_t row = 0, count = values.numel(); row < count; ++row) {
      if (is_true[row]) rows.push_back({0, row});
    }
    lengths = gather_by_piece<int64_t>(mask.spec(), 0, std::ssize(rows));
    for (const int64_t length : lengths) total += length;
  }

  Addresses rows;
  std::vector<int64_t> lengths;
  int64_t total = 0;
};

void require_bools(const ShardTensor& mask) {
  if (mask.dtype() != DType::kBool) throw_invalid_argument("the mask has to be of bools");
}

// Returns the address, among the ranks along `axes`, of the element at a row-major position.
RowRoutes::Address address_of(const Layout& layout, const std::vector<int>& axes,
                              int64_t position) {
  Coordinate place = Shape::filled(layout.topology().axes(), 0);
  RowRoutes::Address address = {0, 0};
  int64_t stride = 1;
  for (int dim = layout.ndim() - 1; dim >= 0; position /= layout.shape()[dim--]) {
    const int64_t index = position % layout.shape()[dim];
    const int64_t piece = layout.piece_holding(dim, index);
    const CutPoints points = layout.cut_points(dim);
    layout.move_to_piece(dim, piece, place);
    address.row += (index - points[piece]) * stride;
    stride *= points[piece + 1] - points[piece];
  }
  for (const int axis : axes)
    address.holder = address.holder * layout.topology().shape()[axis] + place[axis];
  return address;
}

}  // namespace

ShardTensor index_select(const Operand& x, int dim, const Operand& index) {
  const std::vector<ShardTensor> operands = on_one_mesh("index_select", Operands{x, index});
  const OperatorCall call("index_select", operands);
  const ShardTensor& values = operands[0];
  return call.in_place_of_subscript(
      take_selected(select_by_index(values, checked_dim(dim, values.ndim()), operands[1]), values));
}

ShardTensor index_add(const Operand& x, int dim, const Operand& index, const Operand& source,
                      const ShardTensor& out) {
  const std::vector<ShardTensor> operands = on_one_mesh("index_add", Operands{x, index, source});
  const OperatorCall call("index_add", operands);
  const ShardTensor& base = operands[0];
  const Selection selection =
      select_by_index(base, checked_dim(dim, base.ndim()), operands[1], operands[2]);
  const DType dtype = promote_types(base.dtype(), operands[2].dtype());
  const ShardTensor sums = dispatch(SelectRows(selection, /*is_adjoint=*/true),
                                    converted_to(operands[2], at_least_single(dtype)));
  const ShardTensor total = add(reshard_if_needed(base, selection.source),
                                reshard_if_needed(sums, selection.source), out);
  return out.defined() ? total : converted_to(total, dtype);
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
  const auto routes =
      std::make_shared<RowRoutes>(values.mesh(), std::vector<int>(), selected.rows, Fingerprint());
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
  TrueEntries selected(flat);
  // Unless just the first dimension is cut, a rank's elements are not those of its part of `flat`.
  std::vector<int> axes;
  for (int axis = 0; axis < layout.topology().axes(); ++axis) {
    if (source.placements()[axis].is_shard() && layout.topology().shape()[axis] > 1)
      axes.push_back(axis);
  }
  if (!axes.empty() && shape[0] > 1 && axes == cutting_axes(layout, 0)) axes.clear();
  const int64_t origin = flat.local_box().offset[0];
  for (RowRoutes::Address& address : selected.rows) {
    if (!axes.empty()) address = address_of(layout, axes, origin + address.row);
  }
  const auto routes =
      std::make_shared<RowRoutes>(values.mesh(), axes, selected.rows, layout.fingerprint());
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
