#include "shardtensor/core/local_primitive.h"

#include <forward_list>

#include "shardtensor/core/align.h"
#include "shardtensor/core/solved_layouts.h"

namespace shardtensor::internal {

Tensor LocalResult::allocate() const {
  const MeshState& mesh = spec.mesh().state();
  return allocate_local(operation(), mesh.members.get(), shape, dtype, mesh.device);
}

std::vector<ShardSpec> LocalPrimitive::choose_specs(Inputs inputs) const {
  return solve_rule(sharding_rule(inputs), inputs);
}

inline Tensors LocalPrimitive::run_under(const ShardSpec& spec, const Shape& shape, Inputs inputs,
                                         Parts parts) const {
  const DType dtype = result_dtype(inputs);
  const bool is_member = spec.mesh().state().coordinate.has_value();
  Tensors results;
  if (effect() == Effect::kWrite) {
    if (is_member) run_local(parts, {spec, dtype, shape});
    results.push_back(inputs.back());
  } else if (is_member) {
    results.emplace_back(
        std::make_shared<TensorState>(spec, run_local(parts, {spec, dtype, shape})));
  } else {
    results.push_back(allocate(operation(), spec, dtype));
  }
  return results;
}

Tensors LocalPrimitive::evaluate(Inputs inputs) const {
  const std::shared_ptr<const SolvedLayouts>& layouts =
      cached_layouts(choice_key(inputs), inputs, [&] { return choose_specs(inputs); });
  if (effect() == Effect::kWrite) inputs.back().shared_state()->storage().begin_write(operation());
  for (const SolvedLayout& layout : *layouts) {
    if (layout.same_as < 0) return move_and_run(layouts, inputs);
  }
  const TensorState& model = *inputs[layouts->back().same_as].shared_state();
  return run_under(model.spec, model.local.shape(), inputs, {inputs, {}});
}

// `layouts` is a copy, since a move may run operators, which replace what the cache holds.
Tensors LocalPrimitive::move_and_run(
    std::shared_ptr<const SolvedLayouts> layouts,  // NOLINT(performance-unnecessary-value-param)
    Inputs inputs) const {
  absl::InlinedVector<const Tensor*, 4> moved(inputs.size());
  std::forward_list<Tensor> kept;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const SolvedLayout& layout = (*layouts)[index];
    if (layout.same_as >= 0) continue;
    const ShardTensor& input = inputs[index];
    // An operand that stands twice, as in `p * p`, is moved once.
    for (size_t earlier = 0; earlier < index; ++earlier) {
      const SolvedLayout& other = (*layouts)[earlier];
      if (inputs[earlier].shared_state() == input.shared_state() && other.same_as < 0 &&
          *other.layout == *layout.layout)
        moved[index] = moved[earlier];
    }
    if (moved[index] != nullptr) continue;
    moved[index] = &kept.emplace_front(layout.within_part
                                           ? input.shared_state()->local.slice(*layout.within_part)
                                           : reshard_if_needed(input, layout.spec(inputs)).local());
  }
  const ShardSpec spec = layouts->back().spec(inputs);
  check_shape(operation(), spec.shape(), item_size(result_dtype(inputs)));
  return run_under(spec, spec.local_box().shape, inputs, {inputs, moved});
}

}  // namespace shardtensor::internal
