// Trains a U-Net to take many heat steps at once. The mesh's first axis shards the batch, and its
// second shards each field.

#include <absl/flags/flag.h>
#include <shardtensor/shardtensor.h>

#include <cstdio>

#include "examples/common/errors.h"
#include "examples/common/field_training.h"
#include "examples/common/precision.h"
#include "examples/common/program.h"
#include "examples/surrogate/model.h"

ABSL_FLAG(uint32_t, size, 64, "the fields' side, a multiple of 4");
ABSL_FLAG(uint32_t, width, 8, "the channels of the U-Net's top level, a multiple of 4");
ABSL_FLAG(uint32_t, batch, 6, "the fields of one step, over all ranks");
ABSL_FLAG(uint32_t, steps, 200, "the number of training steps");
ABSL_FLAG(uint32_t, domain, 0,
          "the ranks that share each field; 0 means 2 if that divides the job, and else 1");
ABSL_FLAG(bool, shard_parameters, false, "shards the weights and Adam's state over the data axis");
ABSL_FLAG(std::string, dtype, "float32", "float32 or float64");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "",
          "a .npy file for the test fields: at the start, at the end, and as predicted");
ABSL_FLAG(std::string, plot, "", "a PNG file to draw the first of those in, side by side");

namespace {

namespace st = shardtensor;
namespace nn = st::nn;
using examples::fail_argument;

// Takes explicit time steps, with the walls held at 0.
st::ShardTensor diffused(st::ShardTensor fields, int steps) {
  constexpr double kAlpha = 0.2;
  const st::Tensor stencil =
      st::from_vector<double>({0, kAlpha, 0, kAlpha, 1 - 4 * kAlpha, kAlpha, 0, kAlpha, 0},
                              {1, 1, 3, 3})
          .astype(fields.dtype())
          .to(fields.device());
  for (int step = 0; step < steps; ++step) fields = st::conv(fields, stencil, {.padding = {1}});
  return fields;
}

struct Fields {
  // The start is smoothed noise of about unit variance, and the end is what that diffuses into.
  Fields(const st::ShardSpec& spec, st::DType dtype)
      : start(diffused(st::normal(spec, {.stddev = 6, .dtype = dtype}), 8)),
        end(diffused(start, 24)) {}

  st::ShardTensor start;
  st::ShardTensor end;
};

void train(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const int64_t width = absl::GetFlag(FLAGS_width);
  const int64_t batch = absl::GetFlag(FLAGS_batch);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  if (std::min({size, width, batch, steps}) == 0 || size % 4 != 0 || width % 4 != 0)
    fail_argument(
        "--size, --width, --batch and --steps have to be positive, and the first two multiples of "
        "4");
  const st::DType dtype = examples::parse_precision(absl::GetFlag(FLAGS_dtype));

  const st::DeviceMesh mesh =
      examples::data_domain_mesh(world, absl::GetFlag(FLAGS_domain), absl::GetFlag(FLAGS_backend));
  examples::UNet unet(mesh, width, dtype);
  nn::DataParallel model(
      unet, {mesh, "data"},
      {.domain = {st::Shard(2)}, .shard_parameters = absl::GetFlag(FLAGS_shard_parameters)});
  nn::Adam adam(model.parameters());
  const nn::Schedule schedule = nn::cosine_schedule(0.01, steps);
  const st::ShardSpec spec = model.input_spec({batch, 1, size, size});
  for (int64_t step = 1; step <= steps; ++step) {
    const Fields fields(spec, dtype);
    const st::ShardTensor loss = nn::mse_loss(model(fields.start), fields.end);
    adam.zero_grad();
    loss.backward();
    nn::clip_grad_norm(model.parameters(), 1);
    adam.set_learning_rate(schedule(step - 1));
    adam.step();
    if (world.rank() != 0 || (step % 20 != 0 && step != 1)) continue;
    absl::PrintF("step %d of %d: loss %.6f\n", step, steps, loss.item<double>());
    std::fflush(stdout);
  }

  const st::no_grad guard;
  const Fields test(spec, dtype);
  const st::ShardTensor predicted = model(test.start);
  const auto error = (st::norm(predicted - test.end) / st::norm(test.end)).item<double>();
  examples::save_test_fields(st::concatenate({test.start, test.end, predicted}, 1),
                             absl::GetFlag(FLAGS_output), absl::GetFlag(FLAGS_plot));
  if (world.rank() == 0) absl::PrintF("relative_error=%.6f\n", error);
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: surrogate [OPTIONS]\nTrains a U-Net to take 24 heat steps at once.", train);
}
