#include "shardtensor/core/align.h"

#include <algorithm>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// A rule, solved for some operands.
class Solved {
 public:
  Solved(const ShardingRule& rule, std::span<const ShardTensor> inputs)
      : mesh_(inputs[0].mesh()),
        layouts_(layouts_of(inputs)),
        rule_(rule, layouts_),
        solver_(checked_rule(), layouts_) {}

  ShardSpec input(int index) const { return ShardSpec(mesh_, solver_.input(operation(), index)); }
  ShardSpec output() const { return ShardSpec(mesh_, solver_.output(operation())); }

 private:
  static std::vector<const Layout*> layouts_of(std::span<const ShardTensor> inputs) {
    std::vector<const Layout*> layouts;
    layouts.reserve(inputs.size());
    for (const ShardTensor& input : inputs) layouts.push_back(&input.spec().layout());
    return layouts;
  }

  const BoundRule& checked_rule() const {
    if (rule_.problem) fail_operands(*rule_.problem);
    return rule_;
  }

  const DeviceMesh& mesh_;
  std::vector<const Layout*> layouts_;
  BoundRule rule_;
  Solver solver_;
};

bool is_replicated_scalar(const ShardTensor& x) { return x.ndim() == 0 && !has_partial(x.spec()); }

// Along each `Partial` axis one rank holds a written value, and the others an identity.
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

}  // namespace

ShardTensor aligned(const ShardTensor& x, const ShardSpec& spec) {
  if (x.spec() == spec) return x;
  if (!lies_within(x.spec().layout(), spec.layout())) {
    permit_move(operation(), x.spec().layout(), spec.layout());
    return move_to(operation(), x, spec);
  }
  return wrap(spec, x.mesh().is_member()
                        ? x.local().slice(relative_to(spec.local_box(), x.local_box().offset))
                        : x.local());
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
  return aligned(x, spec_for(x.shape(), result)).local();
}

ShardTensor spread_over(const ShardTensor& x, const ShardSpec& spec) {
  const Tensor part = local_for(x, spec);
  return from_part(spec, x.dtype(), [&] { return expanded(part, spec.local_box().shape); });
}

ShardSpec common_spec(std::span<const ShardTensor> operands, bool is_linear) {
  const ShardSpec& widest = std::ranges::max_element(operands, {}, &ShardTensor::ndim)->spec();
  const auto is_ready = [&](const ShardTensor& x) {
    return x.spec() == widest || is_replicated_scalar(x);
  };
  if (!has_partial(widest) && std::ranges::all_of(operands, is_ready)) return widest;
  ShardingRule rule(std::vector<std::string>(operands.size(), "..."), "...");
  return Solved(is_linear ? rule.linear_in_all() : rule, operands).output();
}

ShardSpec resolved_spec(const ShardTensor& x) { return common_spec({&x, 1}); }

std::vector<ShardSpec> solved_specs(const ShardingRule& rule, std::span<const ShardTensor> inputs) {
  const Solved solved(rule, inputs);
  std::vector<ShardSpec> specs;
  specs.reserve(inputs.size() + 1);
  for (int index = 0; index < std::ssize(inputs); ++index) specs.push_back(solved.input(index));
  specs.push_back(solved.output());
  return specs;
}

Arranged arrange(const ShardingRule& rule, std::span<const ShardTensor> inputs) {
  const std::vector<ShardSpec> specs = solved_specs(rule, inputs);
  Arranged arranged = {{}, specs.back()};
  for (size_t index = 0; index < inputs.size(); ++index)
    arranged.inputs.push_back(aligned(inputs[index], specs[index]).local());
  return arranged;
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

ShardTensor copy_under(const ShardTensor& x, const ShardSpec& spec, DType dtype) {
  ShardTensor result = allocate(operation(), spec, dtype);
  const bool keeps_terms = x.spec() == spec && x.dtype() == dtype;
  keeps_terms ? write(result, ShardView{spec.layout(), x.local()}) : write(result, x);
  return result;
}

}  // namespace shardtensor::internal
