// Grows a pattern by the Gray-Scott reaction, and then finds the reaction's two rates from how the
// pattern changes, by differentiating through the time steps.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/io.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "examples/common/errors.h"
#include "examples/common/mesh_shape.h"
#include "examples/common/picture.h"
#include "examples/common/program.h"

ABSL_FLAG(int64_t, size, 128, "the field's side, in cells");
ABSL_FLAG(uint32_t, steps, 3000, "the number of time steps that grow the pattern");
ABSL_FLAG(double, feed, 0.035, "the true rate at which u is fed");
ABSL_FLAG(double, kill, 0.06, "the true rate at which v is removed");
ABSL_FLAG(uint32_t, window, 20, "the number of time steps from the pattern to the observation");
ABSL_FLAG(uint32_t, iterations, 100, "the number of steps of gradient descent");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "gray_scott.npy", "the .npy file to write; a PNG goes beside it");
ABSL_FLAG(std::string, series, "", "a .zarr or .pvd time series to write the growing pattern to");

namespace st = shardtensor;

namespace {

constexpr int64_t kStepsPerOutput = 100;

// These are the concentrations of the two chemicals. The reaction turns u into v.
struct Fields {
  st::ShardTensor u;
  st::ShardTensor v;
};

// Both rates have no dimensions, and are the same on every rank.
struct Rates {
  st::ShardTensor feed;
  st::ShardTensor kill;
};

st::ShardTensor laplacian(const st::ShardTensor& f) {
  return st::roll(f, 1, 0) + st::roll(f, -1, 0) + st::roll(f, 1, 1) + st::roll(f, -1, 1) - 4 * f;
}

Fields react(const Fields& now, const Rates& rates) {
  const auto& [u, v] = now;
  const st::ShardTensor reaction = u * v * v;
  return {u + 0.16 * laplacian(u) - reaction + rates.feed * (1 - u),
          v + 0.08 * laplacian(v) + reaction - (rates.feed + rates.kill) * v};
}

Fields advance(Fields fields, const Rates& rates, int64_t steps) {
  const auto step = st::compile(react);
  for (int64_t done = 0; done < steps; ++done) fields = step(fields, rates);
  return fields;
}

st::ShardTensor misfit(const Fields& a, const Fields& b) {
  const st::ShardTensor du = a.u - b.u;
  const st::ShardTensor dv = a.v - b.v;
  return st::mean(du * du + dv * dv);
}

// The chemical v starts in patches, which are scattered about 40 cells apart.
Fields initial_fields(const st::ShardSpec& spec) {
  const st::ShardTensor patches = st::from_function<double>(spec, [](const st::Shape& i) {
    const auto y = static_cast<double>(i[0]);
    const auto x = static_cast<double>(i[1]);
    return std::cos(0.15 * y + std::sin(0.05 * x)) + std::cos(0.17 * x + std::sin(0.07 * y)) > 1.5;
  });
  return {1 - 0.5 * patches, 0.25 * patches};
}

Rates make_rates(const st::DeviceMesh& mesh, double feed, double kill) {
  const st::ShardSpec spec(mesh, {}, {st::Replicate(), st::Replicate()});
  return {st::full(spec, feed), st::full(spec, kill)};
}

// Returns the rates that take `start` to `observed` in `steps` steps.
Rates recover(const st::World& world, const Fields& start, const Fields& observed, int64_t steps) {
  Rates rates = make_rates(start.u.mesh(), 0.02, 0.05);
  st::nn::Adam optimizer(
      {{"feed", rates.feed.set_requires_grad()}, {"kill", rates.kill.set_requires_grad()}},
      {.learning_rate = 3e-3, .beta1 = 0.7});
  const auto loss_of = st::compile(misfit);
  for (int64_t iteration = 0; iteration < absl::GetFlag(FLAGS_iterations); ++iteration) {
    const st::ShardTensor loss = loss_of(advance(start, rates, steps), observed);
    if (iteration % 10 == 0) {
      const std::string line = absl::StrFormat("iteration %d: feed %.6f, kill %.6f, loss %.3e",
                                               iteration, rates.feed.item<double>(),
                                               rates.kill.item<double>(), loss.item<double>());
      if (world.rank() == 0) absl::PrintF("%s\n", line);
    }
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  return rates;
}

void simulate(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  const int64_t window = absl::GetFlag(FLAGS_window);
  const double feed = absl::GetFlag(FLAGS_feed);
  const double kill = absl::GetFlag(FLAGS_kill);
  if (size < 1 || window < 1)
    examples::fail_argument("gray_scott: --size and --window have to be 1 or more");
  if (!(feed >= 0 && feed <= 0.2 && kill >= 0 && kill <= 0.2))
    examples::fail_argument("gray_scott: got the rates %g and %g; use 0 to 0.2", feed, kill);
  const st::DeviceMesh mesh(world, examples::squarest_mesh_shape(world.size()),
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});

  const Rates truth = make_rates(mesh, feed, kill);
  const st::ShardSpec spec(mesh, {size, size}, {st::Shard(0), st::Shard(1)});
  std::optional<st::SeriesWriter> series;
  if (const std::string path = absl::GetFlag(FLAGS_series); !path.empty())
    series.emplace(mesh, path, st::SeriesOptions{.dimensions = {"y", "x"}, .spacing = {1}});
  Fields pattern = initial_fields(spec);
  for (int64_t done = 0;;) {
    if (series) series->append(static_cast<double>(done), {{"u", pattern.u}, {"v", pattern.v}});
    if (done == steps) break;
    const int64_t more = std::min(kStepsPerOutput, steps - done);
    pattern = advance(pattern, truth, more);
    done += more;
  }
  examples::save_with_picture(absl::GetFlag(FLAGS_output), pattern.v, pattern.v);

  const Rates found = recover(world, pattern, advance(pattern, truth, window), window);
  const auto found_feed = found.feed.item<double>();
  const auto found_kill = found.kill.item<double>();
  if (world.rank() == 0) {
    absl::PrintF("recovered feed %.6f and kill %.6f; the true rates are %g and %g\n", found_feed,
                 found_kill, feed, kill);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: gray_scott [OPTIONS]\nGrows a reaction-diffusion pattern, and recovers its rates.",
      simulate);
}
