// These cases train the examples' models under DataParallel. ddp.py trains them from the same
// numbers in PyTorch.

#include <mpi.h>

#include <cmath>

#include "examples/fits/model.h"
#include "examples/surrogate/model.h"
#include "shardtensor/shardtensor.h"
#include "tools/bench/cases.h"

namespace shardtensor::tools {
namespace {

constexpr int64_t kUNetWidth = 16;
constexpr int64_t kUNetBatch = 8;

ShardTensor wave(const ShardSpec& spec, double pace) {
  const ShardTensor position = arange(spec, {.dtype = DType::kFloat64});
  return astype(sin(pace * position + 0.3 * (position * position % 1009)), DType::kFloat32);
}

// This class holds what the runs of both models share.
class Trainer {
 public:
  Trainer(nn::Module& module, const DeviceMesh& mesh, bool is_sharded = false)
      : model(with_fixed_weights(module), mesh, {.shard_parameters = is_sharded}),
        adam(model.parameters(), {5e-4}) {}

  void step(const ShardTensor& x, const ShardTensor& target) {
    const ShardTensor loss = nn::mse_loss(model(x), target);
    adam.zero_grad();
    loss.backward();
    adam.step();
    if (loss.mesh().is_member()) losses.push_back(loss.item<double>());
  }

  bool has_learnt() const {
    nn::verify_replicas(model.state_dict());
    return losses.empty() || losses.back() < losses.front();
  }

  nn::DataParallel model;
  nn::Adam adam;
  std::vector<double> losses;

 private:
  static nn::Module& with_fixed_weights(nn::Module& module) {
    for (const auto& [name, tensor] : module.state_dict()) {
      const int64_t inputs = tensor.shape().numel() / tensor.shape()[0];
      assign(tensor, wave(tensor.spec(), 1) * (tensor.ndim() == 1 ? 0.5 : 1 / std::sqrt(inputs)));
    }
    return module;
  }
};

// FITS is trained with the sizes of the usual protocol for ETTh1.
struct FitsRun {
  static constexpr int64_t kChannels = 7;
  static constexpr int64_t kLookBack = 360;
  static constexpr int64_t kLength = kLookBack + 96;
  static constexpr int64_t kBatch = 128;

  FitsRun(const DeviceMesh& mesh, int64_t rows)
      : fits(mesh, {kLookBack, kLength - kLookBack, examples::default_cut_off(kLookBack)}),
        trainer(fits, mesh),
        series(wave(ShardSpec(mesh, {kChannels, rows}, {Replicate()}), 0.26)) {}

  void run() {
    const int64_t windows = series.shape()[1] - kLength + 1;
    for (int64_t step = 0; step < windows / kBatch; ++step) {
      const ShardTensor batch =
          empty(trainer.model.input_spec({kBatch, kChannels, kLength}), DType::kFloat32);
      const Box box = batch.local_box();
      for (int64_t window = 0; window < box.shape[0]; ++window) {
        const int64_t start = (step * kBatch + box.offset[0] + window) * 7919 % windows;
        batch.local().select(0, window).copy_from(series.local().slice(1, start, start + kLength));
      }
      trainer.step(slice(batch, 2, 0, kLookBack), slice(batch, 2, kLookBack));
    }
  }

  examples::Fits fits;
  Trainer trainer;
  ShardTensor series;
};

struct UNetRun {
  UNetRun(const DeviceMesh& mesh, int64_t side, bool is_sharded = false)
      : unet(mesh, kUNetWidth, DType::kFloat32),
        trainer(unet, mesh, is_sharded),
        x(wave(trainer.model.input_spec({kUNetBatch, 1, side, side}), 0.1)),
        target(x * x) {}

  void run() { trainer.step(x, target); }

  examples::UNet unet;
  Trainer trainer;
  ShardTensor x;
  ShardTensor target;
};

template <typename Run>
Times time_training(const BenchContext& context, int64_t size, int rounds) {
  Run alone(DeviceMesh::from_ranks(context.gloo_mesh.world(), {1}, {0},
                                   {.backend = context.gloo_mesh.backend()}),
            size);
  Run on_gloo(context.gloo_mesh, size);
  Run on_mpi(context.mpi_mesh, size);
  const auto variant = [](const char* name, Run& run) {
    return Variant{name, [&] { run.run(); }, [&] { return run.trainer.has_learnt(); }};
  };
  Times times = run_benchmark(
      {variant(kOneRank, alone), variant(kOursGloo, on_gloo), variant(kOursMpi, on_mpi)}, rounds,
      1);
  times[kThirdLoss] = on_gloo.trainer.losses[2];
  return times;
}

}  // namespace

Times time_fits(const BenchContext& context, int64_t rows) {
  return time_training<FitsRun>(context, rows, (context.rounds + 2) / 3);
}

Times time_unet(const BenchContext& context, int64_t side) {
  return time_training<UNetRun>(context, side, context.rounds);
}

Times measure_memory_of_optimizer(const BenchContext& context) {
  const auto most_bytes = [&](bool is_sharded) {
    UNetRun run(context.gloo_mesh, 8, is_sharded);
    const int64_t before = memory_stats().bytes_in_use;
    run.run();
    run.trainer.adam.zero_grad();
    auto bytes = static_cast<double>(memory_stats().bytes_in_use - before);
    MPI_Allreduce(MPI_IN_PLACE, &bytes, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return bytes;
  };
  return {{kReplicated, most_bytes(false)}, {kOursGloo, most_bytes(true)}};
}

}  // namespace shardtensor::tools
