#include "shardtensor/ops/index_plan.h"

#include <array>
#include <utility>

#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/row_selection.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr const char* kPlanGather = "IndexPlan::gather";
constexpr const char* kPlanScatterAdd = "scatter_add";

// This is the scope of a call on a tensor, and on a target that may be undefined.
class PlanCall {
 public:
  PlanCall(const char* name, const ShardTensor& operand, const ShardTensor& target)
      : tensors_{operand, target}, call_(name, Inputs(tensors_).first(target.defined() ? 2 : 1)) {}

 private:
  std::array<ShardTensor, 2> tensors_;
  OperatorCall call_;
};

// The sum runs in the dtype of `terms`. Without a target, it is rounded to `dtype` afterwards.
ShardTensor scattered(const RowSelection& selection, const ShardTensor& terms, DType dtype,
                      const ShardTensor& target, RowTransfer* started) {
  if (target.defined()) return add_selected(selection, target, terms, target, started);
  return converted_to(reshard_if_needed(sum_selected(selection, terms, started), selection.source),
                      dtype);
}

}  // namespace

class IndexPlanState {
 public:
  explicit IndexPlanState(const RowSelection& selection)
      : selection_(selection),
        specs_({list_spec(selection.source, 0), list_spec(selection.result, 0)}) {}

  const ShardSpec& gathered_spec() const { return specs_.lists().result; }

  // These two check the arguments of a call, and return the selection for their shape.

  RowSelection to_gather(const ShardTensor& x, const ShardTensor& out) const {
    require_rows(x, specs_.lists().source);
    RowSelection selection = like(x);
    check_target(out, selection.result.shape(), x);
    return selection;
  }

  RowSelection to_scatter(const ShardTensor& rows, const ShardTensor& target) const {
    require_rows(rows, specs_.lists().result);
    check_target(target, with_extent(rows.shape(), 0, selection_.source.shape()[0]), rows);
    return like(target.defined() ? target : rows);
  }

 private:
  static void require_rows(const ShardTensor& x, const ShardSpec& list) {
    if (x.mesh() != list.mesh())
      throw_invalid_argument("the plan is for %s; redistribute the tensor to that mesh",
                             to_string(list.mesh()));
    if (x.ndim() == 0 || x.shape()[0] != list.shape()[0])
      throw_invalid_argument("the plan takes a tensor of %d rows here", list.shape()[0]);
  }

  // An exchange that has started must not fail for a reason that was known beforehand.
  static void check_target(const ShardTensor& target, const Shape& shape, const ShardTensor& x) {
    if (!target.defined()) return;
    if (target.shape() != shape)
      throw_invalid_argument("the second tensor has to have the shape %s", to_string(shape));
    if (!is_storable(x.dtype(), target.dtype()))
      throw_invalid_argument("rows of %s cannot be stored as %s without astype",
                             to_string(x.dtype()), to_string(target.dtype()));
    require_writable(operation(), target, {&x, 1});
  }

  RowSelection like(const ShardTensor& x) const {
    permit_row_exchange(selection_.source, 0);
    auto [source, result] = specs_.like(x);
    return {std::move(source), std::move(result),        0,
            selection_.routes, /*may_repeat_rows=*/true, selection_.lineage};
  }

  RowSelection selection_;
  RowSpecs specs_;
};

struct PendingRows {
  // A write to `moved` after the start changes neither the result nor where its derivative goes.
  PendingRows(bool is_gather, RowSelection its_selection, const ShardTensor& moved,
              ShardTensor its_target)
      : gathers(is_gather),
        selection(std::move(its_selection)),
        operand(attached(moved, grad_edge_of(moved))),
        target(std::move(its_target)) {}

  ShardTensor finish() {
    const PlanCall call(gathers ? kPlanGather : kPlanScatterAdd, operand, target);
    return gathers ? take_selected(selection, operand, target, &transfer)
                   : scattered(selection, operand, dtype_of_sums, target, &transfer);
  }

  bool gathers;
  RowSelection selection;
  ShardTensor operand;
  ShardTensor target;
  DType dtype_of_sums = DType::kFloat64;
  RowTransfer transfer;
};

}  // namespace internal

using namespace internal;

IndexPlan::IndexPlan(const ShardSpec& spec, const ShardTensor& index) {
  const OperatorCall call("IndexPlan", index);
  if (spec.mesh() != index.mesh())
    throw_invalid_argument("the spec is on %s; redistribute the index to that mesh",
                           to_string(spec.mesh()));
  checked_row_spec(spec);
  state_ = std::make_shared<const IndexPlanState>(select_by_index(without_partial(spec), 0, index));
}

IndexPlan IndexPlan::from_local(const ShardSpec& spec, const Tensor& own_indices) {
  const OperatorCall call("IndexPlan", spec);
  const ShardSpec rows = checked_row_spec(spec);
  return {rows, joined_list(own_indices, spec.mesh())};
}

const IndexPlanState& IndexPlan::state(const char* operation) const {
  if (!defined()) fail_argument("%s: the plan is undefined; assign one to it first", operation);
  return *state_;
}

const ShardSpec& IndexPlan::gathered_spec() const { return state("gathered_spec").gathered_spec(); }

ShardTensor IndexPlan::gather(const ShardTensor& x, const ShardTensor& out) const {
  const PlanCall call(kPlanGather, x, out);
  return take_selected(state(kPlanGather).to_gather(x, out), x, out);
}

ShardTensor IndexPlan::scatter_add(const ShardTensor& rows, const ShardTensor& target) const {
  const PlanCall call(kPlanScatterAdd, rows, target);
  return scattered(state(kPlanScatterAdd).to_scatter(rows, target), rows, rows.dtype(), target,
                   nullptr);
}

IndexExchange IndexPlan::start_gather(const ShardTensor& x, const ShardTensor& out) const {
  const PlanCall call(kPlanGather, x, out);
  const RowSelection selection = state(kPlanGather).to_gather(x, out);
  auto pending = std::make_unique<PendingRows>(/*is_gather=*/true, selection,
                                               reshard_if_needed(x, selection.source), out);
  start_taking(selection, pending->operand, pending->transfer);
  return IndexExchange(std::move(pending));
}

IndexExchange IndexPlan::start_scatter_add(const ShardTensor& rows,
                                           const ShardTensor& target) const {
  const PlanCall call(kPlanScatterAdd, rows, target);
  const RowSelection selection = state(kPlanScatterAdd).to_scatter(rows, target);
  const DType dtype = target.defined() ? promote_types(target.dtype(), rows.dtype()) : rows.dtype();
  auto pending = std::make_unique<PendingRows>(
      /*is_gather=*/false, selection,
      reshard_if_needed(converted_to(rows, at_least_single(dtype)), selection.result), target);
  pending->dtype_of_sums = dtype;
  start_adding(selection, pending->operand, pending->transfer);
  return IndexExchange(std::move(pending));
}

IndexExchange::IndexExchange() = default;

IndexExchange::IndexExchange(std::unique_ptr<PendingRows> pending) : pending_(std::move(pending)) {}

IndexExchange::IndexExchange(IndexExchange&& other) noexcept = default;

IndexExchange& IndexExchange::operator=(IndexExchange&& other) noexcept {
  wait_quietly();
  pending_ = std::move(other.pending_);
  result_ = std::move(other.result_);
  return *this;
}

IndexExchange::~IndexExchange() { wait_quietly(); }

ShardTensor IndexExchange::wait() {
  if (const std::unique_ptr<PendingRows> pending = std::move(pending_)) result_ = pending->finish();
  return result_;
}

void IndexExchange::wait_quietly() noexcept {
  error_from([this] { wait(); });
}

}  // namespace shardtensor
