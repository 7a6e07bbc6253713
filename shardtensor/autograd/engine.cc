#include "shardtensor/autograd/engine.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "shardtensor/autograd/leaf_gradients.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {
namespace internal {
namespace {

// The adjoint of broadcasting from `shape`.
ShardTensor summed_to(const ShardTensor& gradient, const Shape& shape) {
  if (gradient.shape() == shape) return gradient;
  const int added = gradient.ndim() - shape.size();
  std::vector<int> dims;
  for (int dim = 0; dim < gradient.ndim(); ++dim) {
    if (dim < added || gradient.shape()[dim] != shape[dim - added]) dims.push_back(dim);
  }
  const ShardTensor total =
      sum_as(gradient, at_least_single(gradient.dtype()), dims, {.keepdims = true});
  dims.resize(added);
  return squeeze(total, dims);
}

// A gradient is sharded where its value was, so that no rank holds more than it did. Pending sums
// along other axes stay pending, to be carried out once.
ShardTensor placed_like(const ShardTensor& gradient, const ShardSpec& value) {
  if (gradient.spec() == value && !has_partial(value)) return gradient;
  if (std::ranges::none_of(value.placements(), &Placement::is_shard)) return gradient;
  SpecBuilder builder(value);
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (!builder.placements[axis].is_shard())
      builder.placements[axis] = gradient.placements()[axis] == Partial() ? Partial() : Replicate();
  }
  return aligned(gradient, builder.spec());
}

// How many edges lead to each node on the way back.
std::unordered_map<const Node*, int> count_uses(const std::vector<Seed>& seeds) {
  std::unordered_map<const Node*, int> uses;
  std::vector<const Node*> unseen;
  for (const Seed& seed : seeds) {
    if (uses.try_emplace(seed.origin.node.get()).second) unseen.push_back(seed.origin.node.get());
  }
  while (!unseen.empty()) {
    const Node* node = unseen.back();
    unseen.pop_back();
    for (const GradEdge& input : node->inputs) {
      if (input.node == nullptr) continue;
      const auto [entry, is_new] = uses.try_emplace(input.node.get());
      ++entry->second;
      if (is_new) unseen.push_back(input.node.get());
    }
  }
  return uses;
}

// The nodes that have got a gradient, and are yet to pass it on.
class Frontier {
 public:
  Frontier(const std::vector<Seed>& seeds, const BackwardOptions& options)
      : retains_graph_(options.retain_graph),
        uses_(count_uses(seeds)),
        leaves_(options.bucket_bytes) {
    for (const Seed& seed : seeds) add("backward", seed.origin, seed.gradient);
  }

  // The latest node has all its gradient, since only later ones use its results.
  void run() {
    while (!waiting_.empty()) {
      Waiting latest = std::move(waiting_.extract(std::prev(waiting_.end())).mapped());
      if (latest.node->is_leaf()) {
        leaves_.add(latest.node, std::move(latest.gradients[0]));
        continue;
      }
      const std::vector<ShardTensor> gradients =
          pass_through(*latest.node, std::move(latest.gradients));
      for (size_t input = 0; input < gradients.size(); ++input) {
        const GradEdge& origin = latest.node->inputs[input];
        if (origin.node == nullptr) continue;
        if (gradients[input].defined()) add(latest.node->name, origin, gradients[input]);
        // A leaf's sum need not wait for its turn.
        if (!origin.node->is_leaf() || --uses_[origin.node.get()] > 0) continue;
        if (const auto leaf = waiting_.extract(origin.node->serial))
          leaves_.add(origin.node, std::move(leaf.mapped().gradients[0]));
      }
    }
    leaves_.finish();
  }

 private:
  struct Waiting {
    std::shared_ptr<Node> node;
    std::vector<ShardTensor> gradients;
  };

  void add(const char* name, const GradEdge& origin, const ShardTensor& gradient) {
    const OperatorCall call(name, gradient);
    const auto& [spec, dtype] = origin.node->outputs[origin.output];
    if (gradient.mesh() != spec.mesh() || !broadcasts_to(spec.shape(), gradient.shape()))
      throw_invalid_argument("a gradient does not suit %s", to_string(spec));
    // The gradient of a half is rounded only once it has all its terms.
    const DType working = at_least_single(dtype);
    ShardTensor term = summed_to(gradient, spec.shape());
    term = placed_like(term.dtype() == dtype ? term : converted_to(term, working), spec);
    Waiting& waiting = waiting_[origin.node->serial];
    waiting.node = origin.node;
    waiting.gradients.resize(origin.node->outputs.size());
    ShardTensor& total = waiting.gradients[origin.output];
    total = total.defined() ? placed_like(converted_to(total, working) + term, spec) : term;
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): they are freed on return.
  std::vector<ShardTensor> pass_through(Node& node, std::vector<ShardTensor> gradients) const {
    const OperatorCall call(node.name, *std::ranges::find_if(gradients, &ShardTensor::defined));
    if (node.has_freed_saved) {
      fail_argument(
          "backward: an earlier backward has freed what the gradient of %s needs; give that one "
          "{.retain_graph = true}",
          node.name);
    }
    for (size_t output = 0; output < gradients.size(); ++output) {
      const auto& [spec, dtype] = node.outputs[output];
      ShardTensor& gradient = gradients[output];
      if (gradient.defined() && gradient.dtype() != dtype)
        gradient = placed_like(astype(gradient, dtype), spec);
    }
    std::vector<ShardTensor> saved;
    saved.reserve(node.saved.size());
    for (const std::shared_ptr<Saved>& slot : node.saved)
      saved.push_back(slot != nullptr ? slot->get(node.name) : ShardTensor());
    if (!retains_graph_ && std::ranges::any_of(saved, &ShardTensor::defined)) {
      node.has_freed_saved = true;
      node.saved.clear();
    }
    return node.adjoint({gradients, saved, node, retains_graph_});
  }

  bool retains_graph_;
  std::map<uint64_t, Waiting> waiting_;
  std::unordered_map<const Node*, int> uses_;
  LeafGradients leaves_;
};

void require_origin(const ShardTensor& x) {
  if (!x.requires_grad())
    throw_invalid_argument(
        "the tensor was not computed from any that needs a gradient, or that was under no_grad");
}

}  // namespace

void run_programs_code(const DeviceMesh& mesh, absl::FunctionRef<void()> fn) {
  const char* name = operation();
  const OperatorCall::Pause pause;
  try {
    fn();
  } catch (const Error& error) {
    mesh.state().reject({error.code(), absl::StrFormat("%s: %s", name, error.what())});
  } catch (const std::exception& error) {
    mesh.state().members->reject(
        {ErrorCode::kExternal, absl::StrFormat("%s: %s", name, error.what())});
    throw;
  }
}

void run_backward(const std::vector<Seed>& seeds, const BackwardOptions& options) {
  const OperatorCall::Pause pause;
  const no_grad guard;
  const ScopedValue<SavedTensorHooks*> untaped(SavedTensorHooks::current(), nullptr);
  Frontier(seeds, options).run();
}

}  // namespace internal

void ShardTensor::backward(const BackwardOptions& options) const {
  {
    const internal::OperatorCall call("backward", *this);
    internal::require_origin(*this);
    if (shape().numel() != 1 || internal::is_complex(dtype()))
      internal::throw_invalid_argument("the tensor is not one real number, so pass its gradient");
  }
  backward(full(internal::replicated_spec(mesh(), shape()), 1, dtype()), options);
}

void ShardTensor::backward(const ShardTensor& gradient, const BackwardOptions& options) const {
  {
    const std::array operands = {*this, gradient};
    const internal::OperatorCall call("backward", operands);
    internal::require_origin(*this);
    if (gradient.shape() != shape())
      internal::throw_invalid_argument("the gradient has another shape than the tensor");
  }
  internal::run_backward({{internal::grad_edge_of(*this), gradient.detach()}}, options);
}

}  // namespace shardtensor
