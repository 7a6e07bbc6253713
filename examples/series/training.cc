#include "examples/series/training.h"

#include <absl/flags/flag.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <optional>
#include <random>

#include "examples/common/errors.h"
#include "examples/common/precision.h"
#include "examples/common/program.h"
#include "examples/common/progress.h"
#include "examples/series/files.h"
#include "examples/series/imputation.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/io/checkpoint.h"
#include "shardtensor/nn/optimizers.h"
#include "shardtensor/nn/schedules.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/tensor/npy.h"

ABSL_FLAG(std::optional<int64_t>, epochs, {}, "the most passes over the training windows");
ABSL_FLAG(std::optional<int64_t>, steps, {}, "a number of steps to stop after");
ABSL_FLAG(std::optional<int64_t>, batch, {}, "the windows of one step, over all ranks");
ABSL_FLAG(std::optional<double>, rate, {},
          "the learning rate, which falls by 5% an epoch after the second");
ABSL_FLAG(uint64_t, seed, 0, "the seed of the weights, the order and the noise");
ABSL_FLAG(std::string, dtype, "float32", "float32 or float64");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "", "a .npy file for the result, with a column for each channel");
ABSL_FLAG(std::string, plot, "", "an SVG file to draw the result in");
ABSL_FLAG(std::string, weights, "", "a folder to write the model's tensors to, as .npy files");
ABSL_FLAG(std::string, checkpoint, "",
          "a folder to save the run in after each epoch, and to resume it from if it exists");

namespace examples {

namespace st = shardtensor;

namespace {

constexpr int64_t kPatience = 20;
constexpr size_t kEvaluationBatch = 256;
constexpr int64_t kMaxPanels = 12;

st::nn::StateDict copy_of(st::nn::StateDict state) {
  for (auto& [name, tensor] : state) tensor = st::clone(tensor);
  return state;
}

// A checkpoint holds this state of a run, besides the model and the optimiser.
struct TrainingState {
  int64_t epochs = 0;
  int64_t steps = 0;
  st::nn::StateDict best = {};
  double best_score = HUGE_VAL;
  int64_t best_epoch = 0;
};

void save_run(const st::World& world, const st::nn::Module& model, st::nn::Optimizer& adam,
              const TrainingState& run_state) {
  const std::string path = absl::GetFlag(FLAGS_checkpoint);
  if (path.empty()) return;
  st::CheckpointWriter saving(world);
  saving.add("model", model.state_dict())
      .add("adam", adam.state_dict())
      .add("random", st::Generator::of(world));
  saving.add("epochs", run_state.epochs).add("steps", run_state.steps).add("best", run_state.best);
  saving.add("best_score", run_state.best_score).add("best_epoch", run_state.best_epoch).save(path);
}

TrainingState resumed_run(const st::World& world, const st::nn::Module& model,
                          st::nn::Optimizer& adam) {
  const std::string path = absl::GetFlag(FLAGS_checkpoint);
  if (path.empty() || !st::CheckpointReader::exists(world, path)) return {};
  const st::CheckpointReader saved(world, path);
  saved.restore("model", model);
  saved.restore("adam", adam);
  saved.restore("random", st::Generator::of(world));
  const auto epochs = saved.scalar<int64_t>("epochs");
  if (world.rank() == 0) absl::PrintF("resuming %s after epoch %d\n", path, epochs);
  return {epochs, saved.scalar<int64_t>("steps"), saved.state("best", model.state_dict()),
          saved.scalar<double>("best_score"), saved.scalar<int64_t>("best_epoch")};
}

void save_weights(const st::World& world, const st::nn::Module& model) {
  const std::string folder = absl::GetFlag(FLAGS_weights);
  world.agree([&] {
    if (world.rank() != 0 || folder.empty()) return;
    mkdir(folder.c_str(), 0777);  // If that fails, writing says why.
    for (const auto& [name, tensor] : model.state_dict())
      st::save_npy(absl::StrFormat("%s/%s.npy", folder, name),
                   tensor.local().to(st::Device::cpu()));
    absl::PrintF("wrote %s\n", folder);
  });
}

}  // namespace

int run_series_program(int argc, char** argv, const char* usage,
                       const std::function<void(const TrainingContext&)>& body,
                       const char* caller_file) {
  const auto run = [&](st::World& world) {
    const st::DType dtype = parse_precision(absl::GetFlag(FLAGS_dtype));
    const st::DeviceMesh mesh(world, {-1},
                              {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});
    world.agree([&] {
      // The paths are checked first, so that a bad one does not waste the training.
      for (const std::string& path : {absl::GetFlag(FLAGS_output), absl::GetFlag(FLAGS_plot)}) {
        if (world.rank() == 0 && !path.empty()) check_writable("--output or --plot", path);
      }
    });
    st::manual_seed(world, absl::GetFlag(FLAGS_seed));
    body({mesh, dtype, Series::from_flags(mesh, dtype)});
  };
  return run_program(WorldKind::kLaunched, argc, argv, usage, run,
                     {caller_file, __FILE__, Series::flags_file(), imputation_flags_file()});
}

int64_t positive(const char* flag, int64_t value) {
  if (value < 1) fail_argument("%s is %d, and has to be 1 or more", flag, value);
  return value;
}

void train(const TrainingContext& context, st::nn::DataParallel& model, const Training& training) {
  const st::World& world = context.mesh.world();
  const int64_t epochs =
      positive("--epochs", absl::GetFlag(FLAGS_epochs).value_or(training.epochs));
  const int64_t batch =
      std::min<int64_t>(positive("--batch", absl::GetFlag(FLAGS_batch).value_or(training.batch)),
                        std::ssize(training.starts));
  const int64_t most_steps = positive("--steps", absl::GetFlag(FLAGS_steps).value_or(INT64_MAX));
  st::nn::Adam adam(model.parameters(),
                    {.learning_rate = absl::GetFlag(FLAGS_rate).value_or(training.rate)});
  const st::nn::Schedule schedule = st::nn::exponential_schedule(adam.learning_rate(), 0.95);
  TrainingState run_state = resumed_run(world, model, adam);
  while (run_state.epochs < std::min(epochs, run_state.best_epoch + kPatience) &&
         run_state.steps < most_steps) {
    const int64_t epoch = ++run_state.epochs;
    adam.set_learning_rate(schedule(std::max<int64_t>(epoch - 2, 0)));
    std::vector<int64_t> starts = training.starts;
    std::shuffle(starts.begin(), starts.end(),
                 std::mt19937_64(absl::GetFlag(FLAGS_seed) * 1000003 + epoch));
    const int64_t steps = std::min(std::ssize(starts) / batch, most_steps - run_state.steps);
    run_state.steps += steps;
    Progress progress(world, steps, /*delay=*/std::chrono::seconds(1));
    double total = 0;
    model.train();
    for (int64_t step = 0; step < steps; ++step) {
      const st::ShardTensor loss = training.loss(std::span(starts).subspan(step * batch, batch));
      adam.zero_grad();
      loss.backward();
      adam.step();
      total += loss.item<double>();
      progress.update(step + 1);
    }
    model.eval();
    const st::no_grad guard;
    const double score = training.validate();
    if (!std::isfinite(total + score))
      fail_argument(
          "the loss is not finite in epoch %d; lower --rate, or look for extreme values in the "
          "data",
          epoch);
    if (world.rank() == 0) {
      absl::PrintF("epoch %d of %d: loss %.6f, validation %.6f\n", epoch, epochs,
                   total / static_cast<double>(steps), score);
      std::fflush(stdout);
    }
    if (score < run_state.best_score)
      run_state = {epoch, run_state.steps, copy_of(model.state_dict()), score, epoch};
    if (steps == std::ssize(starts) / batch) save_run(world, model, adam, run_state);
  }
  model.eval();
  model.load_state_dict(run_state.best);
  save_weights(world, model);
}

void in_batches(std::span<const int64_t> starts,
                const std::function<void(std::span<const int64_t>)>& fn) {
  for (size_t done = 0; done < starts.size(); done += kEvaluationBatch)
    fn(starts.subspan(done, std::min(kEvaluationBatch, starts.size() - done)));
}

void save_results(const TrainingContext& context, const st::Tensor& result,
                  int64_t first_plotted_row,
                  const std::function<std::vector<Curve>(int64_t channel)>& curves_of) {
  context.mesh.world().agree([&] {
    if (context.mesh.world().rank() != 0) return;
    if (const std::string path = absl::GetFlag(FLAGS_output); !path.empty()) {
      st::save_npy(path, result.transpose(0, 1).clone());
      absl::PrintF("wrote %s\n", path);
    }
    if (const std::string path = absl::GetFlag(FLAGS_plot); !path.empty()) {
      std::vector<Panel> panels;
      for (int64_t channel = 0; channel < std::min(context.series.channels(), kMaxPanels);
           ++channel)
        panels.push_back({context.series.names[channel], curves_of(channel)});
      save_plot(path, panels, first_plotted_row);
      absl::PrintF("wrote %s\n", path);
    }
  });
}

}  // namespace examples
