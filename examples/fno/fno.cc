// Trains a Fourier neural operator to solve the Allen-Cahn equation on a periodic unit square:
//
//   u_t = 0.001 (u_xx + u_yy) + u - u^3, from t = 0 to t = 2.
//
// The mesh's first axis shards the batch, and its second shards each field.

#include <absl/flags/flag.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numbers>

#include "examples/common/errors.h"
#include "examples/common/field_training.h"
#include "examples/common/precision.h"
#include "examples/common/program.h"
#include "examples/fno/model.h"

ABSL_FLAG(uint32_t, size, 64, "the fields' side, at least 8 and at least twice --modes");
ABSL_FLAG(uint32_t, modes, 8, "the frequencies of each sign that a layer keeps");
ABSL_FLAG(uint32_t, width, 12, "the channels between the layers");
ABSL_FLAG(uint32_t, layers, 3, "the number of Fourier layers");
ABSL_FLAG(uint32_t, batch, 6, "the fields of one step, over all ranks");
ABSL_FLAG(uint32_t, steps, 200, "the number of training steps");
ABSL_FLAG(uint32_t, domain, 0,
          "the ranks that share each field; 0 means 2 if that divides the job, and else 1");
ABSL_FLAG(std::string, dtype, "float32", "float32 or float64");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "",
          "a .npy file for the test fields: at the start, at the end, and as predicted");
ABSL_FLAG(std::string, plot, "", "a PNG file to draw the first of those in, side by side");

namespace {

namespace st = shardtensor;
namespace nn = st::nn;
using examples::fail_argument;

constexpr int64_t kStartModes = 4;
constexpr double kDiffusivity = 0.001;
constexpr double kTimeStep = 0.25;
constexpr int kTimeSteps = 8;

// Returns smooth random fields, which are the same functions on a grid of any size.
st::ShardTensor random_fields(const st::ShardSpec& spec, st::DType dtype) {
  const st::Shape& shape = spec.shape();
  const st::ShardSpec modes(spec.mesh(), {shape[0], 1, 2 * kStartModes, kStartModes},
                            {st::Shard(0), st::Replicate()});
  return st::irfftn(st::normal(modes, {.stddev = 0.05, .dtype = st::DType::kComplex128}),
                    {.n = {shape[2], shape[3]},
                     .norm = st::FftNorm::kForward,
                     .modes = {kStartModes, kStartModes}},
                    st::empty(spec, dtype));
}

// Each time step solves the diffusion and then the reaction, both exactly.
st::ShardTensor solve_allen_cahn(st::ShardTensor u) {
  const int64_t side = u.shape()[2];
  const st::FftnOptions in_space = {.n = {side, side}};
  const double fading = std::exp(-2 * kTimeStep);
  st::ShardTensor decay;
  for (int step = 0; step < kTimeSteps; ++step) {
    const st::ShardTensor spectrum = st::rfftn(u, in_space);
    if (!decay.defined()) {
      decay = st::from_function<double>(spectrum.spec(), [side](const st::Shape& index) {
        const double wavenumber =
            2 * std::numbers::pi * std::hypot(std::min(index[2], side - index[2]), index[3]);
        return std::exp(-kDiffusivity * kTimeStep * wavenumber * wavenumber);
      });
    }
    spectrum *= decay;
    u = st::irfftn(spectrum, in_space);
    u = u / st::sqrt(fading + (1 - fading) * u * u);
  }
  return u;
}

void train(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const int64_t batch = absl::GetFlag(FLAGS_batch);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  const examples::FnoSizes sizes = {.width = absl::GetFlag(FLAGS_width),
                                    .modes = absl::GetFlag(FLAGS_modes),
                                    .layers = absl::GetFlag(FLAGS_layers)};
  if (std::min({sizes.width, sizes.modes, sizes.layers, batch, steps}) == 0)
    fail_argument("--width, --modes, --layers, --batch and --steps have to be positive");
  if (const int64_t least = 2 * std::max(sizes.modes, kStartModes); size < least)
    fail_argument("--size is %d, and has to be at least %d with --modes=%d", size, least,
                  sizes.modes);
  const st::DType dtype = examples::parse_precision(absl::GetFlag(FLAGS_dtype));

  const st::DeviceMesh mesh =
      examples::data_domain_mesh(world, absl::GetFlag(FLAGS_domain), absl::GetFlag(FLAGS_backend));
  examples::FourierNeuralOperator fno(mesh, sizes, dtype);
  nn::DataParallel model(fno, {mesh, "data"}, {.domain = {st::Shard(2)}});
  nn::Adam adam(model.parameters());
  const nn::Schedule schedule = nn::cosine_schedule(0.02, steps);
  const st::ShardSpec spec = model.input_spec({batch, 1, size, size});
  for (int64_t step = 1; step <= steps; ++step) {
    const st::ShardTensor start = random_fields(spec, dtype);
    const st::ShardTensor loss = nn::mse_loss(model(start), solve_allen_cahn(start));
    adam.zero_grad();
    loss.backward();
    adam.set_learning_rate(schedule(step - 1));
    adam.step();
    if (world.rank() != 0 || (step % 20 != 0 && step != 1)) continue;
    absl::PrintF("step %d of %d: loss %.6f\n", step, steps, loss.item<double>());
    std::fflush(stdout);
  }

  const st::no_grad guard;
  const st::ShardTensor start = random_fields(spec, dtype);
  const st::ShardTensor end = solve_allen_cahn(start);
  const st::ShardTensor predicted = model(start);
  const auto error = (st::norm(predicted - end) / st::norm(end)).item<double>();
  examples::save_test_fields(st::concatenate({start, end, predicted}, 1),
                             absl::GetFlag(FLAGS_output), absl::GetFlag(FLAGS_plot));
  if (world.rank() == 0) absl::PrintF("relative_error=%.6f\n", error);
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: fno [OPTIONS]\nTrains a Fourier neural operator to solve the Allen-Cahn equation.",
      train);
}
