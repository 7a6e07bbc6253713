#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "shardtensor/nn/parallel/layer_source.h"

namespace shardtensor::internal {

/// Runs one call of a model whose parameters are sharded along the data axis. While a module is
/// being called, the handles on its parameters stand for gathered copies. Gradients do not keep
/// those copies, but gather them again from a `LayerSource`.
///
/// At any other time a handle stands for the sharded tensor, which has the same value. So only
/// speed and memory depend on which modules are called, and in what order.
class LayerGatherer final : public SavedSourceFinder,
                            public std::enable_shared_from_this<LayerGatherer> {
 public:
  /// A layer lists parameters that are gathered together, by their places in `parameters()`.
  using Layer = std::vector<int>;

  /// A module whose parameters take at most `layer_bytes` is one layer, with all that is below it.
  LayerGatherer(nn::Module& model, int axis, int64_t layer_bytes);

  /// Calls the model. Each layer is fetched during the one that comes before it in `order`, which
  /// is empty at first, and which this call's own order then replaces. Collective.
  nn::Value call_model(nn::Module& model, const nn::Arguments& arguments,
                       std::vector<Layer>& order);

  /// Returns the result of `call`, which runs `module`, with that module's layer gathered.
  nn::Value call_layer(nn::Module& module, absl::FunctionRef<nn::Value()> call);

  SavedOrigin origin_of(const ShardTensor& tensor) override;
  void note_conversion(const ShardTensor& original, const ShardTensor& converted) override;

 private:
  struct ModelParameter {
    /// Returns whether the parameter is one to gather, and no copy stands for it at present.
    bool needs_gathering() const;

    ShardTensor handle;
    /// This is a constant that shares the storage. It is undefined unless the parameter is
    /// gathered.
    ShardTensor shard = {};
    /// All its copies are this one leaf, so that its gradient is scattered once.
    GradEdge leaf = {};
  };
  /// Describes a storage that holds a gathered copy, or a view of one, in another dtype.
  struct Conversion {
    std::weak_ptr<const Storage> storage;
    uint64_t version;
    std::function<Tensor(const Tensor& fetched)> convert;
  };
  /// Describes a gathered copy that is in use.
  struct CopyInUse {
    int index;
    uint64_t version;
    std::shared_ptr<LayerSource> source;
    std::vector<Conversion> conversions = {};
  };
  /// Says which gathered copy a tensor comes from, if any, and how it was converted, if it was.
  struct CopyPlace {
    CopyInUse* copy = nullptr;
    std::function<Tensor(const Tensor& fetched)> convert = nullptr;
  };

  CopyPlace copy_behind(const ShardTensor& tensor);

  Layer own_layer(nn::Module& module) const;
  /// Adds the parameters of a module and of all below it, and takes their size from `bytes_left`.
  /// Returns false as soon as that is too little.
  bool add_subtree(nn::Module& module, Layer& layer, int64_t& bytes_left) const;
  /// Returns the layer of all the parameters in and below a module, unless they are too large.
  std::optional<Layer> whole_layer(nn::Module& module) const;
  void expect_in_order_registered(nn::Module& module);

  void start_gather(const Layer& layer);
  std::vector<ShardTensor> gather(const Layer& layer);
  void prefetch_after(const Layer& layer);
  void run_gathered(Layer layer, absl::FunctionRef<void()> fn);

  int axis_;
  int64_t layer_bytes_;
  std::vector<ModelParameter> parameters_;
  std::unordered_map<const TensorState*, int> index_of_;
  std::unordered_map<const Storage*, CopyInUse> copies_;

  /// These are the layers that the call is expected to use, and the place of the next among them.
  std::vector<Layer> expected_;
  size_t next_expected_ = 0;
  std::vector<Layer> used_;
  /// These are the gather that is in flight, if any, and its layer.
  std::optional<ParameterGather> gather_;
  Layer layer_in_flight_;
};

}  // namespace shardtensor::internal
