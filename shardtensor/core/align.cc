#include "shardtensor/core/align.h"

#include <algorithm>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

bool is_replicated_scalar(const ShardTensor& x) { return x.ndim() == 0 && !has_partial(x.spec()); }

// Along each `Partial` axis, one rank holds the written value and the others hold an identity.
bool holds_value(const TensorState& tensor) {
  const Coordinate& place = *tensor.mesh().coordinate;
  for (int axis = 0; axis < place.size(); ++axis) {
    const int64_t holder = tensor.holders.empty() ? 0 : tensor.holders[axis];
    if (tensor.spec.placements()[axis].is_partial() && place[axis] != holder) return false;
  }
  return true;
}

void write_part(const TensorState& target, const Tensor& part) {
  const Region to = target.local.region();
  const Tensor source = may_overlap(to, part.region()) ? part.clone() : part;
  cast(to, expanded(source.region(), to.shape));
}

// This primitive converts, broadcasts and moves a tensor into new storage.
class CopyAs final : public Primitive {
 public:
  CopyAs(ShardSpec spec, DType dtype) : spec_(std::move(spec)), dtype_(dtype) {}

  uint64_t hash() const override { return hash_of("CopyAs", dtype_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& x = inputs[0];
    const ShardTensor result = allocate(operation(), spec_, dtype_);
    const bool keeps_terms = x.spec() == spec_ && x.dtype() == dtype_;
    keeps_terms ? write(result, ShardView{spec_.layout(), x.local()}) : write(result, x);
    return {result};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    return {evaluator.copy(inputs[0], spec_, dtype_)};
  }

  // The callers convert, sum or broadcast the derivatives.
  Tensors vjp(const BackwardContext& context) const override { return {context.gradient()}; }
  Tensors jvp(const ForwardContext& context) const override { return {context.tangent()}; }

 private:
  ShardSpec spec_;
  DType dtype_;
};

class Expand final : public LinearPrimitive {
 public:
  explicit Expand(ShardSpec spec) : spec_(std::move(spec)) {}

  uint64_t hash() const override { return hash_of("Expand"); }

  Tensors evaluate(Inputs inputs) const override {
    const Tensor part = local_for(inputs[0], spec_);
    return {
        from_part(spec_, part.dtype(), [&] { return expanded(part, spec_.local_box().shape); })};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    return {evaluator.copy(inputs[0], spec_, inputs[0].dtype())};
  }

  Tensors vjp(const BackwardContext& context) const override { return {context.gradient()}; }

 private:
  ShardSpec spec_;
};

// This primitive gives a tensor a spec under which each rank's part lies within its old one.
class KeepOwnPart final : public Primitive {
 public:
  explicit KeepOwnPart(ShardSpec spec) : spec_(std::move(spec)) {}

  uint64_t hash() const override { return hash_of("KeepOwnPart"); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor& x = inputs[0];
    if (!x.mesh().is_member()) return {wrap(spec_, x.local())};
    return {wrap(spec_, x.local().slice(relative_to(spec_.local_box(), x.local_box().offset)))};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    return {evaluator.copy(inputs[0], spec_, inputs[0].dtype())};
  }

  Tensors vjp(const BackwardContext& context) const override { return {context.gradient()}; }
  Tensors jvp(const ForwardContext& context) const override {
    return {reshard_if_needed(context.tangent(), spec_)};
  }

 private:
  ShardSpec spec_;
};

}  // namespace

ShardTensor reshard_if_needed(const ShardTensor& x, const ShardSpec& spec) {
  if (x.spec() == spec) return x;
  if (x.mesh() == spec.mesh() && lies_within(x.spec().layout(), spec.layout()))
    return dispatch(KeepOwnPart(spec), x);
  permit_move(operation(), x.spec().layout(), spec.layout());
  return redistribute_to_read(x, spec);
}

ShardTensor replicated_if_single(const ShardTensor& x) {
  return x.shape().numel() == 1 ? reshard_if_needed(x, replicated_spec(x.mesh(), x.shape())) : x;
}

ShardTensor copy_as(const ShardTensor& x, const ShardSpec& spec, DType dtype) {
  return dispatch(CopyAs(spec, dtype), x);
}

ShardTensor expand_to(const ShardTensor& x, const ShardSpec& spec) {
  return dispatch(Expand(spec), x);
}

ShardSpec spec_for(const Shape& shape, const ShardSpec& result) {
  if (shape == result.shape()) return result;
  SpecBuilder builder(result);
  const int missing = result.shape().size() - shape.size();
  std::vector<int> kept;
  for (int dim = 0; dim < result.shape().size(); ++dim) {
    if (dim < missing || shape[dim - missing] != builder.shape[dim])
      builder.unshard(dim, Replicate()).resize(dim, 1);
    if (dim >= missing) kept.push_back(dim);
  }
  return builder.rearrange(kept).spec();
}

Tensor local_for(const ShardTensor& x, const ShardSpec& result) {
  if (x.shape() != result.shape() && is_replicated_scalar(x)) return x.local();
  return reshard_if_needed(x, spec_for(x.shape(), result)).local();
}

ShardTensor from_part(const ShardSpec& spec, DType dtype, absl::FunctionRef<Tensor()> make) {
  return spec.mesh().is_member() ? wrap(spec, as_dtype(make(), dtype))
                                 : allocate(operation(), spec, dtype);
}

void write(const ShardTensor& target, const ShardTensor& value) {
  if (value.shape() == target.shape() && value.dtype() == target.dtype() &&
      !has_partial(target.spec())) {
    return write(target, ShardView{value.spec().layout(), value.local()});
  }
  const TensorState& state = target.state(operation());
  const Tensor part = local_for(value, without_partial(state.spec));
  state.storage().begin_write(operation());
  if (!state.mesh().coordinate) return;
  holds_value(state) ? write_part(state, part) : fill_with_identity(state.local, state.spec);
}

void write(const ShardTensor& target, ShardView value) {
  const TensorState& state = target.state(operation());
  permit_move(operation(), value.layout, state.layout());
  state.storage().begin_write(operation());
  if (!state.mesh().coordinate || target.shape().numel() == 0) return;
  if (lies_within(value.layout, state.layout())) {
    const Shape origin = value.layout.box_at(*state.mesh().coordinate).offset;
    return write_part(state, value.local.slice(relative_to(target.local_box(), origin)));
  }
  const Tensor source =
      may_overlap(state.local.region(), value.local.region()) ? value.local.clone() : value.local;
  const Redistribution move = {.operation = operation(),
                               .mesh = state.mesh(),
                               .is_among_members = true,
                               .dtype = target.dtype()};
  move.run({value.layout, source}, {state.layout(), state.local});
}

}  // namespace shardtensor::internal
