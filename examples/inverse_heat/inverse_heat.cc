// Finds the field that heat diffused from, by differentiating through the time steps.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "examples/common/program.h"

ABSL_FLAG(int64_t, size, 64, "the field's side, in cells");
ABSL_FLAG(uint32_t, steps, 100, "the number of time steps");
ABSL_FLAG(uint32_t, iterations, 30, "the number of conjugate-gradient iterations");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "inverse_heat.npy", "the .npy file to write the recovered field to");

namespace st = shardtensor;

namespace {

constexpr double kAlpha = 0.1;
constexpr int64_t kStepsPerCheckpoint = 10;

// Takes one time step on one rank's shard, which comes with its ghost cells around it.
st::ShardTensor step_shard(const std::vector<st::ShardTensor>& parts) {
  const st::ShardTensor& padded = parts[0];
  const auto at = [&](int64_t dy, int64_t dx) {
    return st::slice(st::slice(padded, 0, 1 + dy, padded.shape()[0] - 1 + dy), 1, 1 + dx,
                     padded.shape()[1] - 1 + dx);
  };
  return (1 - 4 * kAlpha) * at(0, 0) + kAlpha * (at(-1, 0) + at(1, 0) + at(0, -1) + at(0, 1));
}

// Only every tenth field is kept for the gradient. The rest are computed again.
st::ShardTensor diffuse(st::ShardTensor u, int64_t steps) {
  for (; steps > 0; steps -= kStepsPerCheckpoint) {
    const auto advance = [count = std::min(steps, kStepsPerCheckpoint)](
                             const std::vector<st::ShardTensor>& inputs) {
      st::ShardTensor field = inputs[0];
      for (int64_t step = 0; step < count; ++step) {
        field =
            st::with_halo(field, {.width = {1, 1}, .boundary = {st::Periodic(), st::Periodic()}});
        field = st::local_map(step_shard, {field}, {.with_halo = true});
      }
      return field;
    };
    u = st::checkpoint(advance, {u});
  }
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

void recover(st::World& world) {
  const int64_t size = absl::GetFlag(FLAGS_size);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  if (size < 1)
    throw st::Error(st::ErrorCode::kInvalidArgument, "inverse_heat: --size has to be 1 or more");
  int columns = static_cast<int>(std::sqrt(world.size()));
  while (world.size() % columns != 0) --columns;
  const st::DeviceMesh mesh(world, {-1, columns},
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
