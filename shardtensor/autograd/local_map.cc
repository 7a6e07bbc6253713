#include "shardtensor/autograd/local_map.h"

#include <algorithm>
#include <memory>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/autograd/wall_inputs.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/halo.h"
#include "shardtensor/core/halo_options_check.h"
#include "shardtensor/core/halo_walls.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor {

using namespace internal;

namespace {

ShardTensor on_own_mesh(const DeviceMesh& mesh, const Tensor& part) {
  return wrap(replicated_spec(own_mesh(mesh), part.shape()), part);
}

// Describes how one tensor passes between the global program and a rank's own. Reading and writing
// are each other's adjoints, so the gradient of what was read is written, and the other way round.
struct Port {
  // Returns this rank's part of `x`, which is a derivative.
  Tensor read(const ShardTensor& x) const {
    const ShardTensor value = reshard_if_needed(x, without_partial(spec));
    return halo != nullptr ? with_halo(value, without_constants(halo->options)).local_with_halo()
                           : value.local();
  }

  // Returns the tensor that the ranks' parts make up. An undefined part is 0.
  ShardTensor write(const ShardTensor& part) const {
    const ShardSpec whole = without_partial(spec);
    const ShardTensor own = wrap(whole,
                                 part.defined() ? part.local()
                                                : Tensor::zeros(padded_shape(whole, halo.get()),
                                                                dtype, spec.mesh().device()),
                                 halo);
    if (halo != nullptr) accumulate_halo(own);
    return wrap(spec, own.local());
  }

  // The spec is `Partial` along the axes where ranks that read the same part write terms.
  ShardSpec spec;
  DType dtype;
  // The halo is null unless the parts have ghost cells.
  std::shared_ptr<const Halo> halo = nullptr;
};

// Holds the inputs and outputs of the graph that one rank has recorded by itself. The lists are
// empty outside the mesh.
struct OwnGraph {
  std::vector<GradEdge> inputs;
  std::vector<GradEdge> outputs;
  // These edges lead out of the graph, to tensors that the function captured.
  std::vector<GradEdge> captured;
};

// This primitive stands for the dependence of a result, which is its first input, on the tensors
// that the function captured, which are the others. Only `backward` reaches those, from inside the
// rank's own graph. Any other pass that wants their gradients throws, where it would miss a term.
class CaptureCheck final : public Primitive {
 public:
  uint64_t hash() const override { return hash_of("CaptureCheck"); }
  Tensors evaluate(Inputs inputs) const override { return {detached(inputs[0])}; }

  Tensors vjp(const BackwardContext& context) const override {
    const bool is_served = context.accumulates_in_leaves && context.wants(0);
    if (!is_served && std::ranges::count(context.wanted.subspan(1), true) != 0) {
      // The function may have captured the tensor on this rank alone.
      context.gradient().mesh().state().reject(
          {ErrorCode::kInvalidArgument,
           "local_map: its function captured a tensor whose gradient is wanted, which only "
           "backward "
           "gives, and only if an input of local_map needs a gradient too; pass the tensor as an "
           "input, or capture its detach()"});
    }
    return {context.gradient()};
  }
};

// Returns `result` behind a `CaptureCheck`, if it needs one. That differs between ranks, so the
// node is not made by `dispatch`, which would change the lineage.
ShardTensor with_capture_check(ShardTensor result, std::span<const GradEdge> captured) {
  if (captured.empty() || !result.defined() || !thread_context.is_recording) return result;
  const GradEdge edge = grad_edge_of(result);
  auto node = std::make_shared<Node>("local_map", std::span(&result, 1));
  node->needs_gradient = true;
  node->primitive = std::make_shared<const CaptureCheck>();
  node->inputs = {edge};
  node->inputs.insert(node->inputs.end(), captured.begin(), captured.end());
  if (edge.node != nullptr) node->outputs[0].tangents = edge.node->outputs[edge.output].tangents;
  return attached(result, {std::move(node)});
}

// This primitive is a computation whose graph may differ between ranks. All ranks see it as one
// node, so they make the same collective calls in `backward`. Its gradient is another such
// computation.
class PerRankPrimitive : public Primitive {
 public:
  // Saving the inputs makes every rank notice together if one is overwritten, or has to be
  // recomputed.
  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  Tensors vjp(const BackwardContext& context) const override;
  Tensors jvp(const ForwardContext& context) const override {
    return with_capture_checks(jvp_from_vjp(context));
  }

  // Makes `results`, which come from this rank's graph, depend on what its function captured.
  Tensors with_capture_checks(Tensors results) const {
    for (ShardTensor& result : results)
      result = with_capture_check(std::move(result), graph_->captured);
    return results;
  }

 protected:
  PerRankPrimitive(std::vector<Port> inputs, std::vector<Port> outputs)
      : inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

  // Returns whether its own graph leads into that of an earlier node, which `backward` has yet to
  // reach.
  virtual bool shares_own_graph() const { return false; }

  const DeviceMesh& mesh() const { return inputs_[0].spec.mesh(); }
  const std::vector<Port>& input_ports() const { return inputs_; }
  const std::vector<Port>& output_ports() const { return outputs_; }
  // Returns this rank's graph, which `evaluate` fills in.
  OwnGraph& graph() const { return *graph_; }

 private:
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::shared_ptr<OwnGraph> graph_ = std::make_shared<OwnGraph>();
};

// The inputs of this primitive are those of another `PerRankPrimitive`, followed by the gradients
// of that one's outputs.
class PerRankGradient final : public PerRankPrimitive {
 public:
  PerRankGradient(std::vector<Port> inputs, std::vector<Port> outputs, OwnGraph forward,
                  const BackwardContext& context)
      : PerRankPrimitive(std::move(inputs), std::move(outputs)),
        forward_(std::move(forward)),
        wanted_(context.wanted.begin(), context.wanted.end()),
        options_{.retain_graph = context.retains_graph, .create_graph = context.is_differentiated},
        accumulates_in_leaves_(context.accumulates_in_leaves) {}

  uint64_t hash() const override { return hash_of("PerRankGradient"); }
  bool shares_own_graph() const override { return true; }

  Tensors evaluate(Inputs inputs) const override {
    const size_t count = wanted_.size();
    graph().inputs = forward_.inputs;
    graph().captured = forward_.captured;
    std::vector<Seed> seeds;
    for (size_t input = count; input < inputs.size(); ++input) {
      const Tensor part =
          inputs[input].defined() ? input_ports()[input].read(inputs[input]) : Tensor();
      if (!mesh().is_member()) continue;
      const ShardTensor gradient =
          part.defined() ? on_own_mesh(mesh(), part).set_requires_grad(options_.create_graph)
                         : ShardTensor();
      graph().inputs.push_back(grad_edge_of(gradient));
      if (part.defined()) seeds.push_back({forward_.outputs[input - count], gradient});
    }

    Tensors found(count);
    if (mesh().is_member()) {
      std::vector<GradEdge> targets(count);
      for (size_t input = 0; input < count; ++input) {
        if (wanted_[input]) targets[input] = forward_.inputs[input];
      }
      run_user_code(
          mesh(), [&] { found = run_backward(seeds, targets, options_, accumulates_in_leaves_); });
      for (const ShardTensor& gradient : found) graph().outputs.push_back(grad_edge_of(gradient));
    }
    Tensors gradients(count);
    for (size_t input = 0; input < count; ++input) {
      if (wanted_[input]) gradients[input] = output_ports()[input].write(found[input]);
    }
    return gradients;
  }

 private:
  OwnGraph forward_;
  std::vector<bool> wanted_;
  BackwardOptions options_;
  bool accumulates_in_leaves_;
};

Tensors PerRankPrimitive::vjp(const BackwardContext& context) const {
  std::vector<Port> ports = inputs_;
  ports.insert(ports.end(), outputs_.begin(), outputs_.end());
  Tensors inputs(context.inputs.begin(), context.inputs.end());
  inputs.insert(inputs.end(), context.gradients.begin(), context.gradients.end());
  BackwardContext inner = context;
  inner.retains_graph |= shares_own_graph();
  return with_capture_checks(
      dispatch_all(PerRankGradient(std::move(ports), inputs_, *graph_, inner), inputs));
}

// Replicas of an input that do different work have terms of its gradient.
Port port_of_input(const ShardTensor& input, const ShardSpec& result, bool with_halo) {
  SpecBuilder builder(without_partial(input.spec()));
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (builder.placements[axis].is_replicate() && !result.placements()[axis].is_replicate())
      builder.placements[axis] = Partial();
  }
  return {builder.spec(), input.dtype(), with_halo ? input.shared_state()->halo : nullptr};
}

class LocalMap final : public PerRankPrimitive {
 public:
  // `fn` is used only by `evaluate`, and is not kept.
  LocalMap(const TensorFunction& fn, Inputs inputs, std::vector<Port> ports, Port result)
      : PerRankPrimitive(std::move(ports), {std::move(result)}),
        fn_(&fn),
        level_(thread_context.tangent_level != nullptr ? thread_context.tangent_level
                                                       : thread_context.level_around_local_map),
        records_(thread_context.is_recording || thread_context.tangent_level != nullptr) {
    for (const ShardTensor& input : inputs) is_variable_.push_back(is_differentiated(input));
  }

  uint64_t hash() const override { return hash_of("LocalMap"); }

  Tensors evaluate(Inputs inputs) const override {
    std::vector<ShardTensor> values;
    std::vector<ShardTensor> fields;
    for (size_t input = 0; input < inputs.size(); ++input) {
      const Port& port = input_ports()[input];
      values.push_back(reshard_if_needed(inputs[input], without_partial(port.spec)));
      if (port.halo != nullptr) fields.push_back(values.back());
    }
    exchange_halo(fields);
    std::vector<ShardTensor> parts;
    for (size_t input = 0; input < inputs.size() && mesh().is_member(); ++input) {
      const Halo* halo = input_ports()[input].halo.get();
      const Tensor& part =
          halo != nullptr ? values[input].local_with_halo() : values[input].local();
      // A later exchange with other values at the walls would change what the gradient has saved.
      const bool may_change = records_ && !faces_of(halo).empty();
      parts.push_back(on_own_mesh(mesh(), may_change ? part.clone() : part));
      graph().inputs.push_back(grad_edge_of(parts.back().set_requires_grad(is_variable_[input])));
    }
    const Port& result = output_ports()[0];
    return {from_part(result.spec, result.dtype, [&] { return run_function(parts, result); })};
  }

 private:
  Tensor run_function(const std::vector<ShardTensor>& parts, const Port& result) const {
    const auto& [spec, dtype, halo] = result;
    const ScopedValue is_inside(thread_context.is_in_local_map, true);
    const ScopedValue is_recording(thread_context.is_recording, records_);
    ShardTensor returned;
    const ScopedValue level(thread_context.level_around_local_map, level_);
    run_user_code(mesh(), [&] {
      returned = (*fn_)(parts);
      if (returned.defined()) refuse_hidden_tangent("the result", returned);
    });
    if (!returned.defined() || returned.mesh() != parts[0].mesh() ||
        returned.shape() != spec.local_box().shape || returned.dtype() != dtype) {
      spec.mesh().state().reject(
          {ErrorCode::kInvalidArgument,
           absl::StrFormat(
               "local_map: on rank %d the function returned %s, but its part of %s is %s %s on the "
               "mesh of its inputs; return that, or set the options spec and dtype",
               spec.mesh().world().rank(), to_string(returned), to_string(spec), to_string(dtype),
               to_string(spec.local_box().shape))});
    }
    graph().outputs = {grad_edge_of(returned)};
    graph().captured = edges_leaving(graph().outputs[0], nodes_before_);
    return returned.local().clone();
  }

  const TensorFunction* fn_;
  const TangentLevel* level_;
  bool records_;
  uint64_t nodes_before_ = nodes_made_so_far();
  std::vector<bool> is_variable_;
};

void check_result_spec(const ShardSpec& spec, std::span<const ShardTensor> inputs) {
  if (spec.mesh() != inputs[0].mesh())
    throw_invalid_argument("the result's %s is on another mesh", to_string(spec));
  for (size_t axis = 0; axis < spec.placements().size(); ++axis) {
    const Placement placement = spec.placements()[axis];
    if (placement.is_partial() && placement != Partial() && is_differentiated(inputs))
      throw_invalid_argument("a result placed %s has no gradient", to_string(placement));
    if (placement.is_replicate() && std::ranges::any_of(inputs, [&](const ShardTensor& x) {
          return x.placements()[axis].is_shard();
        })) {
      throw_invalid_argument("axis %d shards an input, so the result cannot be placed %s", axis,
                             to_string(spec.placements()));
    }
  }
}

}  // namespace

ShardTensor local_map(const TensorFunction& fn, const Operands& inputs,
                      const LocalMapOptions& options) {
  const std::vector<ShardTensor> tensors = on_one_mesh("local_map", inputs);
  const OperatorCall call("local_map", tensors);
  if (!fn) throw_invalid_argument("the function is empty");
  const ShardSpec spec = options.spec ? *options.spec : without_partial(tensors[0].spec());
  const DType dtype = options.dtype.value_or(tensors[0].dtype());
  std::vector<ShardTensor> all = tensors;
  const TensorFunction with_walls = options.with_halo ? add_wall_inputs(fn, all) : nullptr;
  check_result_spec(spec, all);
  std::vector<Port> ports;
  ports.reserve(all.size());
  for (const ShardTensor& tensor : all)
    ports.push_back(port_of_input(tensor, spec, options.with_halo));
  if (options.with_halo && std::ranges::all_of(ports, [](const Port& port) { return !port.halo; }))
    throw_invalid_argument("no input has a halo");
  const LocalMap primitive(with_walls ? with_walls : fn, all, std::move(ports), {spec, dtype});
  return std::move(primitive.with_capture_checks(dispatch_all(primitive, all))[0]);
}

}  // namespace shardtensor
