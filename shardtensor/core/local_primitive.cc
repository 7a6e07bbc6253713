#include "shardtensor/core/local_primitive.h"

#include <forward_list>
#include <optional>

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

Tensors LocalPrimitive::evaluate(Inputs inputs) const {
  const std::shared_ptr<const SolvedLayouts>& cached =
      cached_layouts(choice_key(inputs), inputs, [&] { return choose_specs(inputs); });
  const SolvedLayouts& layouts = *cached;
  std::shared_ptr<const SolvedLayouts> kept_during_moves;
  const bool is_write = effect() == Effect::kWrite;
  if (is_write) inputs.back().shared_state()->storage().begin_write(operation());

  absl::InlinedVector<const Tensor*, 4> parts;
  std::forward_list<Tensor> moved;
  for (const ShardTensor& input : inputs) {
    const SolvedLayout& layout = layouts[parts.size()];
    const Tensor* part = &input.shared_state()->local;
    if (layout.within_part) {
      part = &moved.emplace_front(part->slice(*layout.within_part));
    } else if (layout.same_as < 0) {
      if (kept_during_moves == nullptr) kept_during_moves = cached;
      part = &moved.emplace_front(reshard_if_needed(input, layout.spec(inputs)).local());
    }
    parts.push_back(part);
  }

  const SolvedLayout& output = layouts.back();
  std::optional<ShardSpec> new_spec;
  const ShardSpec& spec = output.same_as >= 0 ? inputs[output.same_as].shared_state()->spec
                                              : new_spec.emplace(output.spec(inputs));
  const DType dtype = result_dtype(inputs);
  Tensors results;
  if (!spec.mesh().state().coordinate) {
    results.push_back(is_write ? inputs.back() : allocate(operation(), spec, dtype));
    return results;
  }
  if (output.same_as < 0) check_shape(operation(), spec.shape(), item_size(dtype));
  Tensor part = run_local(
      Parts(parts), {spec, dtype,
                     output.same_as >= 0 ? inputs[output.same_as].shared_state()->local.shape()
                                         : spec.local_box().shape});
  if (is_write) {
    results.push_back(inputs.back());
  } else {
    results.emplace_back(std::make_shared<TensorState>(spec, std::move(part)));
  }
  return results;
}

}  // namespace shardtensor::internal
