#include "shardtensor/nn/parallel/ready_batches.h"

#include <algorithm>
#include <map>
#include <set>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/parallel/batch_checks.h"
#include "shardtensor/nn/parallel/broadcast.h"
#include "shardtensor/nn/parallel/parameter_shards.h"
#include "shardtensor/nn/parallel/replica_group.h"
#include "shardtensor/nn/parallel/replica_run.h"
#include "shardtensor/nn/value_tree.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kReady = "DataParallel";

using Report = ReplicaRun::Report;

// Returns what `fn` returns on each rank, by rank. If it throws on any, all throw.
std::map<int, std::string> gather_results(const DeviceMesh& mesh,
                                          absl::FunctionRef<std::string()> fn) {
  ProcessGroup& group = mesh.state().require_metadata_group(kReady);
  std::string own;
  const std::optional<Error> error = error_from([&] { own = fn() + "."; });
  std::vector<std::string> texts;
  // A rank that has left others waiting for it knows the cause best.
  if (const std::optional<Error> later =
          error_from([&] { texts = gather_texts(group, kReady, own); }))
    throw Error(error.value_or(*later));
  if (std::ranges::any_of(texts, &std::string::empty))
    throw Error(*first_error(gather_on(group, kReady), error));
  std::map<int, std::string> results;
  for (int member = 0; member < group.size(); ++member)
    results[group.ranks()[member]] = texts[member].substr(0, texts[member].size() - 1);
  return results;
}

std::vector<ParameterOverride> replicated_forms(const nn::Module& module, const ReplicaGrid& grid) {
  const std::vector<ParameterOverride> gathered =
      gathered_along(kReady, module.parameters(), grid.axis);
  std::vector<ParameterOverride> whole;
  for (const nn::NamedTensor& named : tensors_of(module)) {
    const auto found = std::ranges::find_if(gathered, [&](const ParameterOverride& copy) {
      return &copy.original.state(kReady) == &named.tensor.state(kReady);
    });
    whole.push_back(found != gathered.end() ? *found
                                            : ParameterOverride{named.tensor, named.tensor});
    if (!whole.back().substitute.placements()[0].is_replicate())
      fail_argument("%s: \"%s\" is %s; ready batches need buffers to be replicated", kReady,
                    named.name, to_string(named.tensor));
  }
  return whole;
}

Shape rows_shape(const Shape& shape) { return shape.empty() ? Shape{1} : shape; }

ShardSpec joined_spec(const ReplicaGrid& grid, const std::vector<Report>& reports, size_t output) {
  const Report::Output& first = reports[0].outputs[output];
  Shape shape = with_extent(rows_shape(first.shape), 0, 0);
  std::vector<std::vector<int64_t>> cuts(shape.size());
  for (const Report& report : reports) {
    const Report::Output& own = report.outputs[output];
    if (own.column != first.column || own.dtype != first.dtype ||
        without_dim(rows_shape(own.shape), 0) != without_dim(shape, 0)) {
      fail_argument(
          "%s: among the outputs and targets, tensor %d is %s %s for batch 0 and %s %s for batch "
          "%d; let them differ in dimension 0 only, and come from one column of devices",
          kReady, output, to_string(first.dtype), to_string(first.shape), to_string(own.dtype),
          to_string(own.shape), cuts[0].size());
    }
    cuts[0].push_back(rows_shape(own.shape)[0]);
    shape[0] += cuts[0].back();
  }
  cuts[0].resize(grid.replicas());
  return ShardSpec(grid.meshes[first.column], shape, {Shard(0)}, cuts);
}

// Broadcasts the buffers that were written from the first replica, and advances all generators
// alike.
void share_side_effects(const std::vector<ParameterOverride>& whole,
                        const std::vector<Report>& reports, const std::vector<ShardTensor>& own,
                        const World& world) {
  std::set<int64_t> written;
  bool has_own_draws = false;
  for (const Report& report : reports) {
    written.insert(report.written.begin(), report.written.end());
    has_own_draws |= report.own_draws != 0;
  }
  const Generator generator = Generator::of(world);
  generator.set_state({generator.state().seed, generator.state().calls + reports[0].shared_draws +
                                                   (has_own_draws ? 1 : 0)});
  const ScopedValue<SavedTensorHooks*> no_hooks(thread_context.saved_tensor_hooks, nullptr);
  while (!written.empty()) {
    const ShardTensor first = whole[*written.begin()].substitute;
    std::vector<ShardTensor> alike;
    std::vector<ShardTensor> sources;
    std::erase_if(written, [&](int64_t index) {
      const ShardTensor& next = whole[index].substitute;
      if (next.mesh() != first.mesh() || next.dtype() != first.dtype()) return false;
      alike.push_back(next);
      if (!own.empty()) sources.push_back(own[index]);
      return true;
    });
    broadcast_into(kReady, alike, first.mesh().ranks()[0], sources);
  }
}

// Joins what the replicas have computed, each on a graph of its own. Its inputs are the module's
// parameters. Going back through those graphs leaves each replica with a term of each gradient.
class JoinReplicas final : public Primitive {
 public:
  // `run` is used only by `evaluate`, and is not kept.
  JoinReplicas(const ReplicaGrid& grid, const std::vector<Report>& reports, const ReplicaRun& run)
      : mesh_(grid.meshes[0]), run_(&run), leaves_(run.leaves) {
    for (size_t output = 0; output < reports[0].outputs.size(); ++output) {
      const auto needs = [&](const Report& report) {
        return report.outputs[output].needs_gradient;
      };
      outputs_.push_back({joined_spec(grid, reports, output), reports[0].outputs[output].dtype,
                          std::ranges::any_of(reports, needs),
                          run.outputs.empty() ? GradEdge() : grad_edge_of(run.outputs[output])});
    }
  }

  uint64_t hash() const override { return hash_of("JoinReplicas"); }
  bool output_depends_on_inputs(int output, Inputs /*inputs*/) const override {
    return outputs_[output].needs_gradient;
  }

  Tensors evaluate(Inputs /*inputs*/) const override {
    Tensors joined;
    for (const Output& output : outputs_) {
      joined.push_back(allocate(kReady, output.spec, output.dtype));
      const Tensor& part = joined.back().local();
      if (part.numel() != 0)
        part.copy_from(reshaped(run_->outputs[joined.size() - 1].local(), part.shape()));
    }
    return joined;
  }

  // Saving the parameters makes every rank notice together if one is overwritten.
  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    if (context.is_differentiated) refuse_higher_derivatives_of_ready_batches();
    std::vector<Seed> seeds;
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const Output& output = outputs_[index];
      if (!context.gradients[index].defined()) continue;
      const Tensor part = reshard_if_needed(context.gradients[index], output.spec).local();
      if (!output.own_edge.needs_gradient()) continue;
      const ShardSpec& own = output.own_edge.spec();
      seeds.push_back({output.own_edge, from_part(without_partial(own), part.dtype(),
                                                  [&] { return reshaped(part, own.shape()); })});
    }
    Tensors found(context.inputs.size());
    const std::map<int, std::string> uses = gather_results(mesh_, [&] {
      std::ranges::copy(run_backward(seeds, leaves_, {.retain_graph = context.retains_graph},
                                     context.accumulates_in_leaves),
                        found.begin());
      std::string marks;
      for (const ShardTensor& gradient : found) marks += gradient.defined() ? 'x' : ' ';
      return marks;
    });
    return context.for_each_wanted([&](int input) {
      if (std::ranges::none_of(uses, [&](const auto& marks) { return marks.second[input] == 'x'; }))
        return ShardTensor();
      const ShardTensor& parameter = context.inputs[input];
      const ShardSpec terms(parameter.mesh(), parameter.shape(), {Partial()});
      return with_lineage(found[input].defined() ? wrap(terms, found[input].local())
                                                 : zeros(terms, parameter.dtype()),
                          lineage_of(parameter));
    });
  }

 private:
  struct Output {
    ShardSpec spec;
    DType dtype;
    // This says whether the output needs a gradient on any replica.
    bool needs_gradient;
    GradEdge own_edge;
  };

  DeviceMesh mesh_;
  const ReplicaRun* run_;
  std::vector<Output> outputs_;
  // This is empty on a rank that has no batch.
  std::vector<GradEdge> leaves_;
};

}  // namespace

nn::Value run_ready_batches(nn::Module& module, const ReplicaGrid& grid,
                            const std::vector<nn::Batch>& batches) {
  const DeviceMesh& mesh = grid.meshes[0];
  const auto count = static_cast<int>(batches.size());
  if (mesh.shape().size() != 1)
    fail_argument("%s: ready batches need a mesh of one axis, and not %s", kReady, to_string(mesh));
  if (count < 1 || count > grid.replicas())
    fail_argument("%s: got %d batches for %d replicas; give at least one, and at most one each",
                  kReady, count, grid.replicas());
  if (thread_context.tangent_level != nullptr) refuse_higher_derivatives_of_ready_batches();
  require_all_batches_run(grid, batches);
  const std::vector<ParameterOverride> whole = replicated_forms(module, grid);
  const int replica = grid.replica_of(mesh.world().rank()).value_or(count);
  ReplicaRun run;
  const std::map<int, std::string> texts = gather_results(mesh, [&] {
    if (replica < count) run = ReplicaRun(module, grid, whole, batches[replica], replica, count);
    return run.report.encoded();
  });
  std::vector<Report> reports;
  for (int index = 0; index < count; ++index) {
    reports.push_back(Report::decoded(texts.at(mesh.state().topology.rank_at(index))));
    if (reports.back().structure == reports[0].structure) continue;
    fail_argument(
        "%s: the outputs or targets of batches 0 and %d differ in more than their tensors; give "
        "them the same lists, maps, numbers and texts",
        kReady, index);
  }
  share_side_effects(whole, reports, run.own_tensors, mesh.world());

  std::vector<ShardTensor> parameters;
  parameters.reserve(whole.size());
  for (const ParameterOverride& tensor : whole)
    parameters.push_back(needs_gradient(tensor.substitute) ? tensor.substitute : ShardTensor());
  const Tensors joined = [&] {
    const OperatorCall call(kReady, replicated_spec(mesh, {}));
    return dispatch_all(JoinReplicas(grid, reports, run), parameters);
  }();
  auto next = joined.begin();
  return decode(reports[0].structure, [&] { return *next++; });
}

}  // namespace shardtensor::internal
