#include "shardtensor/nn/parallel/layer_gatherer.h"

#include <algorithm>
#include <utility>

#include "shardtensor/autograd/recompute_context.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/registration.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

LayerGatherer::Layer without_repeats(LayerGatherer::Layer layer) {
  std::ranges::sort(layer);
  layer.erase(std::unique(layer.begin(), layer.end()), layer.end());
  return layer;
}

// Calls `fn`, and then `finish`, even if `fn` throws. It is the first error that is reported.
void run_and_finish(absl::FunctionRef<void()> fn, absl::FunctionRef<void()> finish) {
  try {
    fn();
  } catch (...) {
    error_from(finish);
    throw;
  }
  finish();
}

}  // namespace

bool LayerGatherer::ModelParameter::needs_gathering() const {
  return shard.defined() && &handle.shared_state()->storage() == &shard.shared_state()->storage();
}

LayerGatherer::LayerGatherer(nn::Module& model, int axis, int64_t layer_bytes)
    : axis_(axis), layer_bytes_(layer_bytes) {
  const nn::NamedTensors parameters = model.parameters();
  parameters_.reserve(parameters.size());
  for (const auto& [name, handle] : parameters) {
    index_of_[handle.shared_state().get()] = static_cast<int>(parameters_.size());
    parameters_.push_back(
        is_gathered_along(handle, axis)
            ? ModelParameter{handle, detached(handle), leaf_of_gathered(handle, axis)}
            : ModelParameter{handle});
  }
}

LayerGatherer::Layer LayerGatherer::own_layer(nn::Module& module) const {
  Layer layer;
  for (const Registration& registered : Registration::parameters_of(module)) {
    const auto found = index_of_.find(registered.tensor().shared_state().get());
    if (found != index_of_.end() && parameters_[found->second].needs_gathering())
      layer.push_back(found->second);
  }
  return without_repeats(std::move(layer));
}

bool LayerGatherer::add_subtree(nn::Module& module, Layer& layer, int64_t& bytes_left) const {
  for (const int index : own_layer(module)) {
    const ShardTensor& shard = parameters_[index].shard;
    bytes_left -= shard.shape().numel() * item_size(shard.dtype());
    layer.push_back(index);
  }
  return bytes_left >= 0 && std::ranges::all_of(module.children(), [&](const auto& child) {
           return add_subtree(*child.second, layer, bytes_left);
         });
}

std::optional<LayerGatherer::Layer> LayerGatherer::whole_layer(nn::Module& module) const {
  Layer layer;
  int64_t bytes_left = layer_bytes_;
  if (!add_subtree(module, layer, bytes_left)) return std::nullopt;
  return without_repeats(std::move(layer));
}

void LayerGatherer::expect_in_order_registered(nn::Module& module) {
  const std::optional<Layer> whole = whole_layer(module);
  if (Layer layer = whole ? *whole : own_layer(module); !layer.empty())
    expected_.push_back(std::move(layer));
  if (whole) return;
  for (const auto& [name, child] : module.children()) expect_in_order_registered(*child);
}

void LayerGatherer::start_gather(const Layer& layer) {
  if (gather_ && layer_in_flight_ == layer && gather_->is_current()) return;
  std::vector<ShardTensor> shards;
  shards.reserve(layer.size());
  for (const int index : layer) shards.push_back(parameters_[index].shard);
  gather_.emplace("DataParallel", std::move(shards), axis_);
  layer_in_flight_ = layer;
}

std::vector<ShardTensor> LayerGatherer::gather(const Layer& layer) {
  if (SavedTensorHooks* hooks = thread_context.saved_tensor_hooks) {
    for (const int index : layer) hooks->see(parameters_[index].handle);
  }
  start_gather(layer);
  std::vector<ShardTensor> copies = gather_->wait();
  gather_.reset();
  return copies;
}

void LayerGatherer::prefetch_after(const Layer& layer) {
  const auto from = expected_.begin() + static_cast<int64_t>(next_expected_);
  auto found = std::find(from, expected_.end(), layer);
  if (found == expected_.end()) found = std::ranges::find(expected_, layer);
  if (found == expected_.end()) return;
  next_expected_ = found + 1 - expected_.begin();
  // The model may have changed since the order was recorded.
  const auto is_sharded = [&](int index) {
    return index < std::ssize(parameters_) && parameters_[index].shard.defined();
  };
  if (next_expected_ < expected_.size() &&
      std::ranges::all_of(expected_[next_expected_], is_sharded))
    start_gather(expected_[next_expected_]);
}

void LayerGatherer::run_gathered(Layer layer, absl::FunctionRef<void()> fn) {
  // A checkpoint may run again while the layers around it are still gathered.
  std::erase_if(layer, [&](int index) { return !parameters_[index].needs_gathering(); });
  if (layer.empty()) return fn();
  const std::vector<ShardTensor> copies = gather(layer);
  used_.push_back(layer);
  prefetch_after(layer);

  const auto source = std::make_shared<LayerSource>(axis_);
  std::vector<ParameterOverride> overrides;
  overrides.reserve(layer.size());
  for (size_t place = 0; place < layer.size(); ++place) {
    const ModelParameter& parameter = parameters_[layer[place]];
    const Storage& storage = copies[place].shared_state()->storage();
    copies_[&storage] = {layer[place], storage.version(), source};
    overrides.push_back({parameter.handle, attached(copies[place], parameter.leaf)});
  }
  const auto run = [&] {
    const Substitution substitution(overrides);
    fn();
  };
  // What the module has written to a copy belongs in the shards.
  const auto write_back = [&] {
    std::vector<size_t> written;
    for (size_t place = 0; place < layer.size(); ++place) {
      const Storage& storage = copies[place].shared_state()->storage();
      if (copies_.extract(&storage).mapped().version != storage.version()) written.push_back(place);
    }
    for (const size_t place : written) assign(parameters_[layer[place]].shard, copies[place]);
  };
  run_and_finish(run, write_back);
}

nn::Value LayerGatherer::call_layer(nn::Module& module, absl::FunctionRef<nn::Value()> call) {
  // The ranks may do different things in the function of a `local_map`.
  if (thread_context.is_in_local_map) return call();
  const std::optional<Layer> whole = whole_layer(module);
  const Layer layer = whole ? *whole : own_layer(module);
  if (layer.empty()) return call();
  std::vector<ShardTensor> handles;
  handles.reserve(layer.size());
  for (const int index : layer) handles.push_back(parameters_[index].handle);
  const RecomputeContext gathered = [self = shared_from_this(),
                                     layer](absl::FunctionRef<void()> fn) {
    self->run_gathered(layer, fn);
  };
  nn::Value outputs;
  run_in_contexts({&gathered, 1}, [&] { outputs = apart_from(handles, call()); });
  return outputs;
}

nn::Value LayerGatherer::call_model(nn::Module& model, const nn::Arguments& arguments,
                                    std::vector<Layer>& order) {
  expected_ = order;
  if (order.empty()) expect_in_order_registered(model);
  const RecomputeContext gathering = [self = shared_from_this()](absl::FunctionRef<void()> fn) {
    const ScopedValue gatherer(thread_context.layer_gatherer, self.get());
    const ScopedValue<SavedSourceFinder*> finder(thread_context.saved_source_finder, self.get());
    fn();
  };
  nn::Value outputs;
  const auto run = [&] { run_in_contexts({&gathering, 1}, [&] { outputs = model(arguments); }); };
  // Checkpoints keep this object for their second runs, which fetch nothing ahead.
  run_and_finish(run, [&] {
    expected_.clear();
    next_expected_ = 0;
    gather_.reset();
  });
  order = std::exchange(used_, {});
  return outputs;
}

LayerGatherer::CopyPlace LayerGatherer::copy_behind(const ShardTensor& tensor) {
  const TensorState& state = *tensor.shared_state();
  const Storage& storage = state.storage();
  const auto is_here = [&](const Conversion& conversion) {
    return conversion.version == storage.version() && conversion.storage.lock().get() == &storage;
  };
  for (auto& [gathered, copy] : copies_) {
    const auto conversion = std::ranges::find_if(copy.conversions, is_here);
    const bool is_converted = conversion != copy.conversions.end();
    if (gathered != &storage && !is_converted) continue;
    // Only some ranks hold the elements of a `Partial` view, or save a part on a mesh of their own.
    if (copy.version != gathered->version() || has_partial(state.spec) ||
        tensor.mesh() != parameters_[copy.index].shard.mesh())
      return {};
    return {&copy, is_converted ? conversion->convert : nullptr};
  }
  return {};
}

void LayerGatherer::note_conversion(const ShardTensor& original, const ShardTensor& converted) {
  const CopyPlace place = copy_behind(original);
  if (place.copy == nullptr) return;
  const TensorState& to = *converted.shared_state();
  const int64_t count = to.storage().bytes() / item_size(to.local.dtype());
  const auto convert = [earlier = place.convert,
                        source = PlaceInStorage(original.shared_state()->local),
                        target = PlaceInStorage(to.local), count](const Tensor& fetched) {
    const Tensor from = source.view_of(earlier ? earlier(fetched) : fetched);
    Tensor whole = Tensor::empty({count}, target.dtype, fetched.device());
    cast(target.view_of(whole).region(), from.region());
    return whole;
  };
  place.copy->conversions.push_back({to.shared_storage(), to.storage().version(), convert});
}

SavedOrigin LayerGatherer::origin_of(const ShardTensor& tensor) {
  const auto [copy, convert] = copy_behind(tensor);
  if (copy == nullptr) return {};
  copy->source->add(copy->index, parameters_[copy->index].shard);
  return {copy->source, copy->index, convert};
}

}  // namespace shardtensor::internal
