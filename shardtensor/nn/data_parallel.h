#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/nn/collate.h"
#include "shardtensor/nn/devices.h"
#include "shardtensor/nn/module.h"

namespace shardtensor::nn {

struct DataParallelOptions {
  /// The outputs are gathered on this device. By default they stay sharded.
  std::optional<int> output_device = {};
  /// On a mesh of several axes, these are the inputs' placements along the axes other than the data
  /// axis. By default, and if it lacks the dimension, an input is replicated.
  std::vector<Placement> domain = {};
  /// This shards the parameters along the data axis, and with them their gradients and an
  /// optimiser's state. A layer's parameters are gathered while it is being called, and again for
  /// its gradient. A call on ready batches gathers the whole model.
  bool shard_parameters = false;
  /// If this is set, only the `Tensor` inputs of this world rank count, and others may pass
  /// `Tensor()`. By default all ranks pass the same whole batch, and a call throws if their
  /// checksums differ.
  std::optional<int> src = {};
  /// With `shard_parameters`, a module whose parameters take at most this many bytes is gathered as
  /// one layer, together with all the modules below it. Of a larger one, each child is gathered by
  /// itself.
  int64_t layer_bytes = 64 << 10;
};

/// Runs a module on a batch that is cut along dimension 0, with piece i on replica i. Losses and
/// gradients are those of the whole batch on one rank. Every rank of the world makes every call.
class DataParallel : public Module {
 public:
  /// Moves the module's parameters and buffers: every handle on one now stands for a replicated
  /// tensor, with the first replica's values and no gradient yet. The wrapper has the module's
  /// parameter names, and follows the module if that is moved. Once the module has been destroyed,
  /// calls throw.
  DataParallel(Module& module, const Devices& devices, DataParallelOptions options = {});

  /// Returns one mesh for each column of the devices. Inputs go to the first.
  const std::vector<DeviceMesh>& meshes() const;
  int replicas() const;
  /// Returns the spec that a scattered input of `shape` has, for a program that makes only each
  /// rank's shard.
  ShardSpec input_spec(const Shape& shape) const;

  /// Scatters a value as a call scatters its inputs. Tensors become `ShardTensor`s, and those of no
  /// dimensions are replicated. One that is sharded along the data axis already keeps its cuts.
  Value scatter(const Value& value) const;

  /// Joins the replicas' own batches, which may have any numbers of rows, into one input or target.
  /// This is for a program in which each rank reads its own data, as under PyTorch's DDP. The rows
  /// are copied, and none is sent. All ranks of a replica pass that replica's whole batch; a rank
  /// that is not on the first of the `meshes()` may pass `Tensor()`. Tensors of no dimensions, and
  /// those marked `unsplit()`, are the same on all ranks.
  Value from_local(const Value& batch) const;
  ShardTensor from_local(const Tensor& batch) const { return from_local(Value(batch)).tensor(); }

  using Module::operator();
  ShardTensor operator()(const Tensor& x) { return (*this)({.positional = {x}}).tensor(); }

  /// Holds the tensors of all batches, concatenated along dimension 0. Those of no dimensions make
  /// a vector.
  struct Joined {
    Value outputs;
    Value targets;
  };

  /// Runs the module on batch i alone, on replica i, which alone needs it: others may pass an
  /// empty `Batch` there. It throws if a rank holds a batch that none runs. A replica without one
  /// adds nothing to the gradients. `BatchNorm` and `Dropout` treat the batches as one, so all have
  /// to reach those alike; otherwise they may take different paths. It needs meshes of one axis.
  Joined operator()(const std::vector<Batch>& batches);

 protected:
  Value call(const Arguments& arguments) override;

 private:
  Module& module() const { return wrapped_.get("DataParallel"); }
  ShardTensor scattered(const Value& tensor) const;
  ShardTensor joined(const Tensor& rows) const;
  std::vector<Placement> placements_for(int ndim, bool is_split) const;
  Value gathered(const Value& outputs) const;

  std::shared_ptr<const internal::ReplicaGrid> grid_;
  DataParallelOptions options_;
  std::optional<DeviceMesh> output_mesh_;
  /// These are the layers of sharded parameters, in the order in which the last call used them.
  std::vector<std::vector<int>> layer_order_;
};

}  // namespace shardtensor::nn
