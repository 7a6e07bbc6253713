#include "shardtensor/autograd/engine.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "shardtensor/autograd/leaf_gradients.h"
#include "shardtensor/autograd/saved_fetches.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

namespace {

// Returns the sum of all of `gradient` as a pending sum of `shape`, which has one element. `sum`
// would send such a total at once.
ShardTensor pending_total(const ShardTensor& gradient, const Shape& shape) {
  std::vector<Placement> placements = gradient.placements();
  std::ranges::replace_if(placements, &Placement::is_shard, Partial());
  const ShardSpec spec(gradient.mesh(), shape, placements);
  const Reduction reduction(gradient.spec(), {}, /*keepdims=*/true);
  const ShardTensor total = from_part(spec, at_least_single(gradient.dtype()), [&] {
    return reshaped(reduction.own(ReduceOp::kSum, gradient.local()), shape);
  });
  return with_lineage(total, hash_of("pending_total", lineage_of(gradient)));
}

// Sums a gradient down to `shape`, which is the adjoint of broadcasting from that shape.
ShardTensor summed_to(const ShardTensor& gradient, const Shape& shape) {
  if (gradient.shape() == shape) return gradient;
  const auto is_summable = [](Placement one) { return !one.is_partial() || one == Partial(); };
  if (thread_context.defers_sums && shape.numel() == 1 &&
      std::ranges::all_of(gradient.placements(), is_summable))
    return pending_total(gradient, shape);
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
  return reshard_if_needed(gradient, builder.spec());
}

// Accumulates the gradient of one value.
class GradientSum {
 public:
  bool defined() const { return total_.defined() || !parts_.empty(); }

  void add(const Node::Output& value, const ShardTensor& gradient) {
    // The gradient of a half is rounded only once it has all its terms.
    const DType working = at_least_single(value.dtype);
    ShardTensor term = summed_to(gradient, value.spec.shape());
    term =
        placed_like(term.dtype() == value.dtype ? term : converted_to(term, working), value.spec);
    total_ =
        total_.defined() ? placed_like(converted_to(total_, working) + term, value.spec) : term;
  }

  // Gradients of parts wait until they are together as large as the value. So n slices take time
  // in proportion to n, and little memory.
  void add_part(const Node::Output& value, const View& view, const ShardTensor& gradient) {
    views_.push_back(view);
    parts_.push_back(gradient);
    elements_in_parts_ += view.shape.numel();
    if (elements_in_parts_ >= value.spec.shape().numel()) add_parts(value);
  }

  // Adds the parts now if they are large, so that they are fused with what made them.
  void add_large_parts(const Node::Output& value) {
    if (!parts_.empty() && elements_in_parts_ >= value.spec.shape().numel() / 4) add_parts(value);
  }

  ShardTensor take(const Node::Output& value) {
    if (!parts_.empty()) add_parts(value);
    return std::move(total_);
  }

 private:
  void add_parts(const Node::Output& value) {
    const std::vector<ShardTensor> parts = std::exchange(parts_, {});
    const OperatorCall call("backward", parts[0]);
    const DType dtype = parts.size() > 1 ? at_least_single(value.dtype) : value.dtype;
    add(value, scatter_views(without_partial(value.spec), dtype, std::exchange(views_, {}), parts));
    elements_in_parts_ = 0;
  }

  ShardTensor total_;
  std::vector<View> views_;
  std::vector<ShardTensor> parts_;
  int64_t elements_in_parts_ = 0;
};

// Says how far back a pass goes.
enum class PassExtent : uint8_t { kToAllLeaves, kToTargets, kToNearestTargets };

class BackwardPass {
 public:
  BackwardPass(std::span<const GradEdge> targets, const BackwardOptions& options, PassExtent extent)
      : is_differentiated_(options.create_graph || thread_context.tangent_level != nullptr),
        retains_graph_(options.retain_graph || options.create_graph),
        accumulates_in_leaves_(extent == PassExtent::kToAllLeaves),
        leaves_(options, is_differentiated_) {
    for (const GradEdge& edge : targets) {
      results_.emplace_back();
      if (!edge.needs_gradient()) continue;
      std::shared_ptr<GradientSlot>& slot = targets_[key_of(*edge.node, edge.output)];
      const Node::Output& value = edge.node->outputs[edge.output];
      if (slot == nullptr)
        slot = std::make_shared<GradientSlot>(GradientSlot{value.spec, value.dtype});
      results_.back() = slot;
      oldest_target_ = std::min(oldest_target_, edge.node->serial);
      if (extent == PassExtent::kToNearestTargets) last_nodes_.insert(edge.node.get());
    }
  }

  Tensors run(const std::vector<Seed>& seeds) {
    find_needed_nodes(seeds);
    for (const Seed& seed : seeds) {
      if (is_needed(seed.edge)) add("backward", seed.edge, seed.gradient);
    }
    // The latest node has all its gradient, since only later ones use its results.
    const bool is_all_deferred = thread_context.evaluator != nullptr;
    const LazyScope scope(LazyScope::kKeepMode);
    scope.run([&] {
      while (!waiting_.empty()) {
        if (!is_all_deferred) enter_call_of(*waiting_.rbegin()->second.node, scope.evaluator());
        finish(std::move(waiting_.extract(std::prev(waiting_.end())).mapped()));
      }
    });
    if (!is_all_deferred) thread_context.evaluator = nullptr;
    leaves_.finish();
    Tensors gradients;
    for (const std::shared_ptr<GradientSlot>& slot : results_)
      gradients.push_back(slot != nullptr ? slot->gradient : ShardTensor());
    return gradients;
  }

 private:
  // Holds a node that has received a gradient, and has yet to pass it on.
  struct Waiting {
    std::shared_ptr<Node> node;
    std::vector<GradientSum> sums;
  };
  // A key keeps its slot alive, since the leaf may be freed during the pass.
  using Key = std::pair<std::shared_ptr<const void>, int>;

  // A leaf is known by its slot, which a gathered copy of a sharded parameter shares with it.
  static Key key_of(const Node& node, int output) {
    const std::shared_ptr<GradientSlot> slot = node.slot.lock();
    return slot != nullptr ? Key(slot, 0) : Key(node.shared_from_this(), output);
  }

  // Returns the slot that wants the gradient of one output, or null if none does.
  std::shared_ptr<GradientSlot> slot_for(const Node& node, int output) const {
    if (!targets_.empty()) {
      if (const auto found = targets_.find(key_of(node, output)); found != targets_.end())
        return found->second;
    }
    if (!accumulates_in_leaves_ || !node.is_leaf()) return nullptr;
    // Other ranks may still have the leaf, so its gradient is summed even if it has gone here.
    const std::shared_ptr<GradientSlot> slot = node.slot.lock();
    const Node::Output& value = node.outputs[0];
    return slot != nullptr ? slot
                           : std::make_shared<GradientSlot>(GradientSlot{value.spec, value.dtype});
  }

  bool is_needed(const GradEdge& edge) const { return uses_.contains(edge.node.get()); }

  // Fills `uses_` with the nodes on the way from the seeds to a gradient that is wanted.
  void find_needed_nodes(const std::vector<Seed>& seeds) {
    const uint64_t oldest = accumulates_in_leaves_ ? 0 : oldest_target_;
    std::vector<const Node*> nodes;
    const auto reach = [&](const GradEdge& edge) -> int* {
      if (!edge.needs_gradient() || edge.node->serial < oldest) return nullptr;
      const auto [entry, is_new] = uses_.try_emplace(edge.node.get());
      if (is_new) nodes.push_back(edge.node.get());
      return &entry->second;
    };
    for (const Seed& seed : seeds) reach(seed.edge);
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows meanwhile.
    for (size_t next = 0; next < nodes.size(); ++next) {
      if (last_nodes_.contains(nodes[next])) continue;
      for (const GradEdge& input : nodes[next]->inputs) {
        if (int* uses = reach(input)) ++*uses;
      }
    }
    if (accumulates_in_leaves_) return;
    std::ranges::sort(nodes, {}, &Node::serial);
    for (const Node* node : nodes) {
      bool leads_to_target = has_needed_input(*node);
      for (int output = 0; output < std::ssize(node->outputs); ++output)
        leads_to_target |= slot_for(*node, output) != nullptr;
      if (!leads_to_target) uses_.erase(node);
    }
  }

  // The gradients of one compiled call are deferred, and run together.
  void enter_call_of(const Node& node, LazyEvaluator& evaluator) {
    if (node.is_leaf() || node.compiled_call == compiled_call_) return;
    for (const GradEdge& edge : std::exchange(given_parts_, {})) {
      if (const auto found = waiting_.find(edge.node->serial); found != waiting_.end())
        found->second.sums[edge.output].add_large_parts(edge.node->outputs[edge.output]);
    }
    evaluator.flush();
    compiled_call_ = node.compiled_call;
    thread_context.evaluator = compiled_call_ != 0 ? &evaluator : nullptr;
  }

  bool has_needed_input(const Node& node) const {
    return !last_nodes_.contains(&node) &&
           std::ranges::any_of(node.inputs, [&](const GradEdge& edge) { return is_needed(edge); });
  }

  GradientSum& sum_for(const GradEdge& edge) {
    Waiting& waiting = waiting_[edge.node->serial];
    waiting.node = edge.node;
    waiting.sums.resize(edge.node->outputs.size());
    return waiting.sums[edge.output];
  }

  void add(const char* name, const GradEdge& edge, const ShardTensor& gradient) {
    const OperatorCall call(name, gradient);
    if (gradient.mesh() != edge.spec().mesh() ||
        !broadcasts_to(edge.spec().shape(), gradient.shape()))
      throw_invalid_argument("a gradient does not suit %s", to_string(edge.spec()));
    sum_for(edge).add(edge.node->outputs[edge.output], gradient);
  }

  void finish(Waiting waiting) {
    Node& node = *waiting.node;
    std::vector<ShardTensor> gradients(node.outputs.size());
    const bool goes_on = has_needed_input(node) || (!node.is_leaf() && accumulates_in_leaves_);
    for (int output = 0; output < std::ssize(gradients); ++output) {
      if (!waiting.sums[output].defined()) continue;
      ShardTensor& gradient = gradients[output] = waiting.sums[output].take(node.outputs[output]);
      if (const std::shared_ptr<GradientSlot> slot = slot_for(node, output))
        leaves_.add(slot, goes_on ? gradient : std::move(gradient));
    }
    if (!goes_on) return;

    const Tensors passed = pass_through(node, std::move(gradients));
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const GradEdge& edge = node.inputs[input];
      if (is_needed(edge) && input < passed.size() && passed[input].defined())
        add(node.name, edge, passed[input]);
    }
    // A leaf is finished as soon as its gradient is complete, ahead of the order of serial numbers.
    for (const GradEdge& edge : node.inputs) {
      if (!is_needed(edge) || !edge.node->is_leaf() || --uses_[edge.node.get()] > 0) continue;
      if (auto leaf = waiting_.extract(edge.node->serial)) finish(std::move(leaf.mapped()));
    }
  }

  // Returns the gradients of the node's inputs, apart from those that it has added itself.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): they are freed on return.
  Tensors pass_through(Node& node, std::vector<ShardTensor> gradients) {
    const OperatorCall call(node.name, *std::ranges::find_if(gradients, &ShardTensor::defined));
    for (size_t output = 0; output < gradients.size(); ++output) {
      const Node::Output& value = node.outputs[output];
      ShardTensor& gradient = gradients[output];
      if (gradient.defined() && gradient.dtype() != value.dtype)
        gradient = placed_like(astype(gradient, value.dtype), value.spec);
    }
    if (const std::span<const View> parts = node.primitive->parts_taken(); !parts.empty()) {
      const GradEdge& whole = node.inputs[0];
      if (compiled_call_ != 0) given_parts_.push_back(whole);
      for (size_t part = 0; part < parts.size() && is_needed(whole); ++part) {
        if (gradients[part].defined())
          sum_for(whole).add_part(whole.node->outputs[whole.output], parts[part], gradients[part]);
      }
      return {};
    }
    absl::InlinedVector<bool, 8> wanted;
    for (const GradEdge& edge : node.inputs) wanted.push_back(is_needed(edge));
    const Tensors saved = take_saved(node);
    return node.primitive->vjp({.gradients = gradients,
                                .inputs = Inputs(saved).first(node.inputs.size()),
                                .outputs = Inputs(saved).subspan(node.inputs.size()),
                                .edges = node.inputs,
                                .wanted = wanted,
                                .is_differentiated = is_differentiated_,
                                .retains_graph = retains_graph_,
                                .accumulates_in_leaves = accumulates_in_leaves_});
  }

  // If the gradients are to be differentiated, saved tensors get back their places in the graph.
  Tensors take_saved(Node& node) {
    if (node.has_freed_saved) {
      fail_argument(
          "backward: an earlier backward or grad has freed what the gradient of %s needs; give "
          "that one "
          "{.retain_graph = true}",
          node.name);
    }
    const size_t inputs = node.inputs.size();
    Tensors saved(std::max(node.saved.size(), inputs + node.outputs.size()));
    for (size_t place = 0; place < node.saved.size(); ++place) {
      if (node.saved[place] == nullptr) continue;
      saved[place] = node.saved[place]->get(node.name);
      if (!is_differentiated_) continue;
      if (place < inputs) {
        saved[place] = attached(saved[place], node.inputs[place]);
      } else if (place - inputs < node.outputs.size() && is_inexact(saved[place].dtype())) {
        saved[place] =
            attached(saved[place], {node.shared_from_this(), static_cast<int>(place - inputs)});
      }
    }
    fetches_.note_read(node);
    if (!retains_graph_ && !node.saved.empty()) {
      node.has_freed_saved = true;
      node.saved.clear();
    }
    return saved;
  }

  bool is_differentiated_;
  bool retains_graph_;
  bool accumulates_in_leaves_;
  std::map<Key, std::shared_ptr<GradientSlot>> targets_;
  std::vector<std::shared_ptr<GradientSlot>> results_;
  uint64_t oldest_target_ = UINT64_MAX;
  // The pass does not go through these nodes.
  std::set<const Node*> last_nodes_;
  std::map<uint64_t, Waiting> waiting_;
  // For each node that is needed, this counts the edges to it that are yet to be followed.
  std::unordered_map<const Node*, int> uses_;
  SavedFetches fetches_{uses_};
  LeafGradients leaves_;
  // These are the compiled call that the pass is in, or 0, and the values that it has taken parts
  // of.
  uint64_t compiled_call_ = 0;
  std::vector<GradEdge> given_parts_;
};

Tensors run_pass(const std::vector<Seed>& seeds, std::span<const GradEdge> targets,
                 const BackwardOptions& options, PassExtent extent) {
  ThreadContext& context = thread_context;
  const OperatorCall::Pause pause;
  const ScopedValue is_recording(context.is_recording, options.create_graph);
  const ScopedValue<const AutocastState*> no_autocast(context.autocast, nullptr);
  const ScopedValue defers_sums(context.defers_sums, !options.sync_gradients &&
                                                         !options.create_graph &&
                                                         context.tangent_level == nullptr);
  const ScopedValue<bool*> has_left_graph(context.has_left_graph, nullptr);
  const ScopedValue hooks(context.saved_tensor_hooks,
                          options.create_graph ? context.saved_tensor_hooks : nullptr);
  return BackwardPass(targets, options, extent).run(seeds);
}

}  // namespace

Tensors run_backward(const std::vector<Seed>& seeds, std::span<const GradEdge> targets,
                     const BackwardOptions& options, bool accumulates_in_leaves) {
  return run_pass(seeds, targets, options,
                  accumulates_in_leaves ? PassExtent::kToAllLeaves : PassExtent::kToTargets);
}

Tensors run_partial_backward(const std::vector<Seed>& seeds, std::span<const GradEdge> targets,
                             const BackwardOptions& options) {
  return run_pass(seeds, targets, options, PassExtent::kToNearestTargets);
}

std::vector<GradEdge> edges_leaving(const GradEdge& output, uint64_t last_outside) {
  std::vector<GradEdge> leaving;
  std::set<std::pair<const Node*, int>> seen;
  for (std::vector<const GradEdge*> edges = {&output}; !edges.empty();) {
    const GradEdge& edge = *edges.back();
    edges.pop_back();
    if (!edge.needs_gradient() || !seen.emplace(edge.node.get(), edge.output).second) continue;
    if (edge.node->serial <= last_outside) {
      leaving.push_back(edge);
    } else {
      for (const GradEdge& input : edge.node->inputs) edges.push_back(&input);
    }
  }
  return leaving;
}

Tensors jvp_from_vjp(const ForwardContext& context) {
  const bool creates_graph = needs_gradient(context.inputs) || needs_gradient(context.tangents);
  const ScopedValue is_recording(thread_context.is_recording, true);
  const ScopedValue<const AutocastState*> no_autocast(thread_context.autocast, nullptr);
  Tensors gradients;
  std::vector<GradEdge> targets;
  for (const ShardTensor& output : context.outputs) {
    const bool has_derivative = output.defined() && is_inexact(output.dtype());
    gradients.push_back(
        has_derivative ? zeros(without_partial(output.spec()), output.dtype()).set_requires_grad()
                       : ShardTensor());
    targets.push_back(grad_edge_of(gradients.back()));
  }
  absl::InlinedVector<bool, 8> wanted;
  for (const ShardTensor& tangent : context.tangents) wanted.push_back(tangent.defined());
  const Tensors of_inputs = context.primitive->vjp({.gradients = gradients,
                                                    .inputs = context.inputs,
                                                    .outputs = context.outputs,
                                                    .edges = {},
                                                    .wanted = wanted,
                                                    .is_differentiated = true,
                                                    .retains_graph = true});
  std::vector<Seed> seeds;
  for (size_t input = 0; input < wanted.size(); ++input) {
    const ShardTensor& gradient = of_inputs[input];
    if (!wanted[input] || !gradient.defined()) continue;
    const ShardTensor& tangent = context.tangents[input];
    seeds.push_back({grad_edge_of(gradient), gradient.shape() == tangent.shape()
                                                 ? tangent
                                                 : expand_to(tangent, resolved_spec(gradient))});
  }
  return run_backward(seeds, targets, {.retain_graph = true, .create_graph = creates_graph},
                      /*accumulates_in_leaves=*/false);
}

void run_user_code(const DeviceMesh& mesh, absl::FunctionRef<void()> fn) {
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

}  // namespace shardtensor::internal
