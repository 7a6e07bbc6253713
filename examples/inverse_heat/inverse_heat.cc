// Finds the field that heat diffused from, by differentiating through the time steps.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <functional>
#include <string>
#include <utility>

#include "examples/common/mesh_shape.h"
#include "examples/common/program.h"

ABSL_FLAG(int64_t, size, 64, "the field's side, in cells");
ABSL_FLAG(uint32_t, steps, 100, "the number of time steps");
ABSL_FLAG(uint32_t, iterations, 30, "the number of conjugate-gradient iterations");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "inverse_heat.npy", "the .npy file to write the recovered field to");

namespace st = shardtensor;

namespace {

constexpr double kAlpha = 0.1;

st::ShardTensor heat_step(const st::ShardTensor& u) {
  return (1 - 4 * kAlpha) * u +
         kAlpha * (st::roll(u, 1, 0) + st::roll(u, -1, 0) + st::roll(u, 1, 1) + st::roll(u, -1, 1));
}

st::ShardTensor diffuse(st::ShardTensor u, int64_t steps) {
  const auto step = st::compile(heat_step);
  for (int64_t done = 0; done < steps; ++done) u = step(u);
  return u;
}

// Returns the gradient, with respect to `start`, of half the squared distance between `observed`
// and the field that `start` diffuses into.
st::ShardTensor gradient_at(const st::ShardTensor& start, const st::Operand& observed,
                            int64_t steps) {
  const st::ShardTensor u = start.detach().set_requires_grad(true);
  const st::ShardTensor difference = st::subtract(diffuse(u, steps), observed);
  (st::sum(difference * difference) / 2).backward();
  return u.grad();
}

// The field has two hot spots and a cold one, which are close enough to blur into each other.
st::ShardTensor true_field(const st::ShardSpec& spec) {
  const auto size = static_cast<double>(spec.shape()[0]);
  return st::from_function<double>(spec, [=](const st::Shape& i) {
    const auto spot = [&](double y, double x) {
      const double distance =
          std::hypot(static_cast<double>(i[0]) / size - y, static_cast<double>(i[1]) / size - x) /
          0.07;
      return std::exp(-distance * distance / 2);
    };
    return spot(0.4, 0.35) + 0.8 * spot(0.4, 0.6) - 0.7 * spot(0.6, 0.5);
  });
}

// Returns the median time of a few runs, in milliseconds.
double time_of(const std::function<st::ShardTensor()>& run) {
  std::array<std::chrono::duration<double, std::milli>, 5> times = {};
  for (auto& time : times) {
    const auto start = std::chrono::steady_clock::now();
    // Reading a sum waits for the other ranks, and for a GPU.
    st::sum(run()).item<double>();
    time = std::chrono::steady_clock::now() - start;
  }
  std::ranges::sort(times);
  return times[times.size() / 2].count();
}

void recover(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  if (size < 1)
    throw st::Error(st::ErrorCode::kInvalidArgument, "inverse_heat: --size has to be 1 or more");
  const st::DeviceMesh mesh(world, examples::squarest_mesh_shape(world.size()),
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});
  const st::ShardTensor truth =
      true_field(st::ShardSpec(mesh, {size, size}, {st::Shard(0), st::Shard(1)}));
  const st::ShardTensor observed = diffuse(truth, steps);
  const auto report = [&](const std::string& what, const st::ShardTensor& field) {
    const auto error = (st::norm(field - truth) / st::norm(truth)).item<double>();
    if (world.rank() == 0) absl::PrintF("%s: relative error %.2e\n", what, error);
  };
  report(absl::StrFormat("after %d steps of diffusion", steps), observed);

  // The loss is quadratic, so the gradient with nothing observed is a product with its Hessian.
  const st::ShardTensor u = st::zeros_like(truth);
  const st::ShardTensor residual = -gradient_at(u, observed, steps);
  st::ShardTensor direction = st::clone(residual);
  auto squared = st::dot(residual, residual).item<double>();
  const double negligible = 1e-30 * squared;
  for (int64_t iteration = 1; iteration <= absl::GetFlag(FLAGS_iterations) && squared > negligible;
       ++iteration) {
    const st::ShardTensor hessian_product = gradient_at(direction, 0, steps);
    const st::ShardTensor length = squared / st::dot(direction, hessian_product);
    u += length * direction;
    residual -= length * hessian_product;
    const double before = std::exchange(squared, st::dot(residual, residual).item<double>());
    direction = residual + squared / before * direction;
    if (iteration % 5 == 0) report(absl::StrFormat("iteration %d", iteration), u);
  }
  report("recovered", u);

  const double forward = time_of([&] { return diffuse(u, steps); });
  const double gradient = time_of([&] { return gradient_at(u, observed, steps); });
  if (world.rank() == 0) {
    absl::PrintF("a forward run takes %.3f ms, and a gradient %.3f ms, which is %.1f times that\n",
                 forward, gradient, gradient / forward);
  }

  const st::Tensor result = u.gather(/*dst=*/0);
  world.agree([&] {
    if (world.rank() != 0) return;
    st::save_npy(absl::GetFlag(FLAGS_output), result.to(st::Device::cpu()));
    absl::PrintF("wrote %s\n", absl::GetFlag(FLAGS_output));
  });
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: inverse_heat [OPTIONS]\nRecovers a field from what diffusion has left of it.",
      recover);
}
