#include "shardtensor/nn/parallel/parameter_layouts.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/registration.h"
#include "shardtensor/nn/sharding.h"

namespace shardtensor {
namespace internal {
namespace {

// Takes the place of a leaf that has been replaced. Reaching it in `backward` throws.
class ReplacedLeaf final : public Primitive {
 public:
  explicit ReplacedLeaf(std::string name) : name_(std::move(name)) {}

  uint64_t hash() const override { return hash_of("ReplacedLeaf"); }
  Tensors evaluate(Inputs /*inputs*/) const override { refuse(); }
  Tensors vjp(const BackwardContext& /*context*/) const override { refuse(); }

 private:
  [[noreturn]] void refuse() const {
    fail_argument(
        "backward: it has reached a tensor that was computed from \"%s\" before that was "
        "replicated or sharded, so the gradient would be lost; compute it inside forward",
        name_);
  }

  std::string name_;
};

}  // namespace

ShardSpec replicated_along(const ShardSpec& spec, int axis) {
  std::vector<Placement> placements = spec.placements();
  placements[axis] = Replicate();
  return ShardSpec(spec.mesh(), spec.layout().with_placements("Module", std::move(placements)));
}

ShardSpec cut_along(const ShardSpec& spec, int axis, int dim, int64_t blocks) {
  SpecBuilder builder(spec);
  builder.placements[axis] = Shard(dim);
  const int64_t block_length = blocks > 0 ? spec.shape()[dim] / blocks : 0;
  const CutPoints cuts = CutPoints::balanced(blocks, spec.mesh().shape()[axis]);
  builder.lengths[dim].resize(cuts.pieces());
  for (int64_t piece = 0; piece < cuts.pieces(); ++piece)
    builder.lengths[dim][piece] = (cuts[piece + 1] - cuts[piece]) * block_length;
  return ShardSpec(spec.mesh(), spec.shape(), builder.placements, builder.lengths);
}

ShardSpec sharded_along(const ShardSpec& spec, int axis) {
  const int64_t parts = spec.mesh().shape()[axis];
  const Shape& shape = spec.shape();
  std::optional<int> best;
  int64_t least = shape.numel();
  for (int dim = 0; dim < shape.size() && least > 0; ++dim) {
    const int64_t largest_part = shape.numel() / shape[dim] * ceil_div(shape[dim], parts);
    if (largest_part >= least || std::ranges::count(spec.placements(), Shard(dim)) != 0) continue;
    least = largest_part;
    best = dim;
  }
  return best ? cut_along(spec, axis, *best, shape[*best]) : spec;
}

ShardSpec spec_for_new_parameter(const ShardSpec& spec) {
  if (!thread_context.shards_new_parameters ||
      std::ranges::any_of(spec.placements(), &Placement::is_shard))
    return spec;
  ShardSpec spread = spec;
  for (int axis = 0; axis < spec.mesh().shape().size(); ++axis)
    spread = sharded_along(spread, axis);
  return spread;
}

ProvisionalAxes provisional_axes_in(nn::Module& module) {
  ProvisionalAxes found;
  for (Registration& parameter : Registration::parameters_of(module)) {
    if (!parameter.provisional_axes().empty())
      found[parameter.tensor().shared_state().get()] = &parameter.provisional_axes();
  }
  for (const auto& [name, child] : module.children()) found.merge(provisional_axes_in(*child));
  return found;
}

void replace_for_good(const nn::NamedTensor& registered, const ShardTensor& replacement) {
  const TensorState& state = *registered.tensor.shared_state();
  replacement.set_requires_grad(registered.tensor.requires_grad());
  if (is_leaf(registered.tensor))
    state.grad_edge.node->primitive = std::make_shared<const ReplacedLeaf>(registered.name);
  rebind(registered.tensor, *replacement.shared_state());
  ++state.replications;
}

}  // namespace internal

nn::sharded_construction::sharded_construction()
    : was_in_force_(std::exchange(internal::thread_context.shards_new_parameters, true)) {}

nn::sharded_construction::~sharded_construction() {
  internal::thread_context.shards_new_parameters = was_in_force_;
}

}  // namespace shardtensor
