#include "shardtensor/nn/data_parallel.h"

#include <algorithm>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/from_local.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/scatter.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/parallel/batch_checks.h"
#include "shardtensor/nn/parallel/broadcast.h"
#include "shardtensor/nn/parallel/layer_gatherer.h"
#include "shardtensor/nn/parallel/parameter_layouts.h"
#include "shardtensor/nn/parallel/ready_batches.h"
#include "shardtensor/nn/replicate.h"
#include "shardtensor/nn/value_tree.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

constexpr const char* kDataParallel = "DataParallel";

void check_options(const ReplicaGrid& grid, const DataParallelOptions& options) {
  const DeviceMesh& mesh = grid.meshes[0];
  if (options.output_device && !grid.replica_of(*options.output_device)) {
    fail_argument("%s: the output device %d is outside the list of devices; choose one of them",
                  kDataParallel, *options.output_device);
  }
  if (options.src) mesh.state().check_root(kDataParallel, "src", *options.src);
  if (options.layer_bytes < 0)
    fail_argument("%s: layer_bytes is %d; give 0 or more", kDataParallel, options.layer_bytes);
  const auto is_unfit = [](Placement placement) {
    return placement.is_partial() || (placement.is_shard() && placement.dim() < 0);
  };
  if (!options.domain.empty() && (std::ssize(options.domain) != mesh.shape().size() - 1 ||
                                  std::ranges::any_of(options.domain, is_unfit))) {
    fail_argument(
        "%s: the domain is %s, on %s; give Replicate() or a Shard(dim), counted from 0, for each "
        "axis but the data axis",
        kDataParallel, to_string(options.domain), to_string(mesh));
  }
}

// Moves the module's tensors to the replicas, a few at a time, so that no rank needs room for more.
void move_to_replicas(Module& module, const ReplicaGrid& grid, bool shards_parameters) {
  const NamedTensors tensors = tensors_of(module);
  const size_t parameters = module.parameters().size();
  const ProvisionalAxes provisional = provisional_axes_in(module);
  // `values` has the values of a tensor on the mesh where it belongs.
  const auto install = [&](size_t index, const ShardTensor& values, bool is_copy) {
    ShardSpec spec = values.spec();
    const auto found = provisional.find(tensors[index].tensor.shared_state().get());
    if (found != provisional.end()) {
      for (const int axis : std::exchange(*found->second, {})) {
        if (!is_copy) spec = replicated_along(spec, axis);
      }
    }
    if (shards_parameters && index < parameters && spec.placements()[grid.axis].is_replicate())
      spec = sharded_along(spec, grid.axis);
    if (spec != values.spec())
      return replace_for_good(tensors[index], redistribute_as(kDataParallel, values, spec));
    replace_for_good(tensors[index], is_copy ? values : clone(values));
  };
  std::vector<size_t> sharded;
  std::vector<size_t> whole;
  for (size_t index = 0; index < tensors.size(); ++index)
    (grid.source_of(kDataParallel, tensors[index]) ? whole : sharded).push_back(index);
  const no_grad guard;
  for (const size_t index : sharded) install(index, tensors[index].tensor, /*is_copy=*/false);
  const int64_t most_bytes = ReplicateOptions().bucket_bytes;
  for (size_t next = 0; next < whole.size();) {
    const size_t first = next;
    NamedTensors some;
    for (int64_t bytes = 0; next < whole.size() && bytes < most_bytes; ++next) {
      some.push_back(tensors[whole[next]]);
      bytes += some.back().tensor.shape().numel() * item_size(some.back().tensor.dtype());
    }
    std::vector<ShardTensor> copies = broadcast(kDataParallel, grid, some, most_bytes);
    for (size_t place = 0; place < copies.size(); ++place)
      install(whole[first + place], std::exchange(copies[place], {}), /*is_copy=*/true);
  }
}

}  // namespace

DataParallel::DataParallel(Module& module, const Devices& devices, DataParallelOptions options)
    : options_(std::move(options)) {
  grid_ = std::make_shared<const ReplicaGrid>(kDataParallel, devices, tensors_of(module));
  check_options(*grid_, options_);
  if (options_.output_device) {
    MeshOptions alike = meshes()[0].state().options;
    alike.names = {};
    output_mesh_ =
        DeviceMesh::from_ranks(meshes()[0].world(), {1}, {*options_.output_device}, alike);
  }
  move_to_replicas(module, *grid_, options_.shard_parameters);
  wrapped_ = ModuleRef(module);
  children_.emplace_back("", nullptr);
  is_training_ = module.is_training();
}

const std::vector<DeviceMesh>& DataParallel::meshes() const { return grid_->meshes; }

int DataParallel::replicas() const { return grid_->replicas(); }

std::vector<Placement> DataParallel::placements_for(int ndim, bool is_split) const {
  std::vector<Placement> placements(meshes()[0].shape().size());
  if (!is_split) return placements;
  std::ranges::copy(options_.domain, placements.begin());
  placements.pop_back();
  placements.insert(placements.begin() + grid_->axis, Shard(0));
  std::ranges::replace_if(
      placements, [&](Placement placement) { return placement.dim() >= ndim; }, Replicate());
  return placements;
}

ShardSpec DataParallel::input_spec(const Shape& shape) const {
  return ShardSpec(meshes()[0], shape, placements_for(shape.size(), /*is_split=*/true));
}

ShardTensor DataParallel::scattered(const Value& tensor) const {
  const DeviceMesh& mesh = meshes()[0];
  const auto spec_for = [&](const Shape& shape) {
    return ShardSpec(mesh, shape, placements_for(shape.size(), !tensor.is_unsplit()));
  };
  if (tensor.kind() == Value::Kind::kTensor) {
    const ShardTensor& x = tensor.tensor();
    const ShardSpec spec = spec_for(x.shape());
    const bool is_ready =
        std::ranges::count(meshes(), x.mesh()) != 0 &&
        (options_.domain.empty() ? x.placements()[grid_->axis] == spec.placements()[grid_->axis]
                                 : x.placements() == spec.placements());
    return is_ready ? x : x.redistribute(spec);
  }
  const Tensor& whole = tensor.plain();
  if (options_.src) {
    int32_t ndim = whole.ndim();
    internal::broadcast(mesh.state().require_metadata_group(kDataParallel),
                        {.operation = kDataParallel, .is_metadata = true}, *options_.src,
                        borrow(&ndim, {}).region());
    return scatter_tensor(whole, *options_.src, mesh, placements_for(ndim, !tensor.is_unsplit()));
  }
  if (!whole.defined()) {
    mesh.state().reject({ErrorCode::kInvalidArgument,
                         absl::StrFormat("%s: a Tensor input is undefined on rank %d; pass the "
                                         "whole batch on every rank, or set the option src",
                                         kDataParallel, mesh.world().rank())});
  }
  ShardTensor x = allocate(kDataParallel, spec_for(whole.shape()), whole.dtype());
  if (mesh.is_member()) x.local().copy_from(whole.slice(x.local_box()));
  return x;
}

Value DataParallel::scatter(const Value& value) const {
  Value inputs = map_tensors(value, [&](const Value& tensor) { return scattered(tensor); });
  if (!options_.src) require_same_batch(*grid_, plain_tensors_in(value));
  return inputs;
}

ShardTensor DataParallel::joined(const Tensor& rows) const {
  const DeviceMesh& mesh = meshes()[0];
  std::vector<Placement> by_replica(mesh.shape().size());
  by_replica[grid_->axis] = Shard(0);
  const bool is_used = mesh.is_member() && rows.defined();
  const ShardTensor x =
      shardtensor::from_local(is_used ? rows.to(mesh.device()) : Tensor(), mesh, by_replica);
  const std::vector<Placement> placements = placements_for(x.ndim(), /*is_split=*/true);
  return placements == by_replica ? x : x.redistribute(placements);
}

Value DataParallel::from_local(const Value& batch) const {
  const auto is_own = [](const Value& tensor) {
    return tensor.kind() == Value::Kind::kPlain && !tensor.is_unsplit() &&
           (!tensor.plain().defined() || tensor.plain().ndim() != 0);
  };
  std::vector<Tensor> own;
  map_tensors(batch, [&](const Value& tensor) {
    if (is_own(tensor)) own.push_back(tensor.plain());
    return tensor;
  });
  require_batch_per_replica(*grid_, own);
  return map_tensors(batch, [&](const Value& tensor) -> Value {
    if (is_own(tensor)) return joined(tensor.plain());
    return tensor.is_unsplit() ? scatter(tensor).unsplit() : scatter(tensor);
  });
}

Value DataParallel::gathered(const Value& outputs) const {
  if (!output_mesh_) return outputs;
  return map_tensors(outputs, [&](const Value& output) -> Value {
    if (output.kind() == Value::Kind::kPlain) return output;
    return output.tensor().redistribute(replicated_spec(*output_mesh_, output.tensor().shape()));
  });
}

Value DataParallel::call(const Arguments& arguments) {
  const Value both = scatter(List{arguments.positional, arguments.named});
  const Arguments inputs = {both[0].list(), both[1].map()};
  if (!options_.shard_parameters) return gathered(module()(inputs));
  const auto gatherer =
      std::make_shared<LayerGatherer>(module(), grid_->axis, options_.layer_bytes);
  return gathered(gatherer->call_model(module(), inputs, layer_order_));
}

DataParallel::Joined DataParallel::operator()(const std::vector<Batch>& batches) {
  const Value both = gathered(run_ready_batches(module(), *grid_, batches));
  return {both[0], both[1]};
}

}  // namespace shardtensor::nn
