// Trains a physics-informed network to solve Poisson's equation on the unit square:
//
//   -(u_xx + u_yy) = f inside, and u = 0 on the boundary.
//
// The loss is the equation's residual at points that are sharded over the ranks. It holds second
// derivatives of the network, so training differentiates three times.

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>
#include <shardtensor/shardtensor.h>

#include <numbers>
#include <string>

#include "examples/common/program.h"

ABSL_FLAG(uint32_t, points, 20, "the number of training points along each side");
ABSL_FLAG(uint32_t, width, 16, "the number of units in each of the two hidden layers");
ABSL_FLAG(uint32_t, steps, 1000, "the number of optimizer steps");
ABSL_FLAG(std::string, backend, "gloo", "gloo, mpi or nccl");
ABSL_FLAG(std::string, output, "pinn.npy",
          "the .npy file to write the solution to, on 64x64 cells");

namespace st = shardtensor;

namespace {

constexpr double kPi = std::numbers::pi;
constexpr int64_t kTestSide = 64;

// The coordinates of some points, each of shape [count, 1].
struct Points {
  st::ShardTensor x;
  st::ShardTensor y;
};

// The centers of side x side cells, in row-major order, sharded over the mesh.
Points cell_centers(const st::DeviceMesh& mesh, int64_t side) {
  const st::ShardTensor cell = st::arange(st::ShardSpec(mesh, {side * side, 1}, {st::Shard(0)}));
  return {(cell % side + 0.5) / side, (st::floor_divide(cell, side) + 0.5) / side};
}

// The solution that the network has to find, and the source term that gives it.
st::ShardTensor exact_solution(const Points& at) {
  return st::sin(kPi * at.x) * st::sin(2 * kPi * at.y);
}
st::ShardTensor source_term(const Points& at) { return 5 * kPi * kPi * exact_solution(at); }

class Network : public st::nn::Module {
 public:
  Network(const st::DeviceMesh& mesh, int64_t width)
      : first_(register_module("first", st::nn::Linear(mesh, 2, width, kDoubles))),
        second_(register_module("second", st::nn::Linear(mesh, width, width, kDoubles))),
        last_(register_module("last", st::nn::Linear(mesh, width, 1, kDoubles))) {}

  // The factor is 0 on the boundary, so the boundary condition needs no term in the loss.
  st::ShardTensor solution(const Points& at) {
    const st::ShardTensor centered = 4 * st::concatenate({at.x, at.y}, 1) - 2;
    const st::ShardTensor hidden = st::tanh(second_(st::tanh(first_(centered))));
    return 16 * at.x * (1 - at.x) * at.y * (1 - at.y) * last_(hidden);
  }

 private:
  static constexpr st::nn::LayerOptions kDoubles = {.dtype = st::DType::kFloat64};

  st::nn::Linear& first_;
  st::nn::Linear& second_;
  st::nn::Linear& last_;
};

// Each value of `u` depends on its own point alone, so the gradient of their sum has the derivative
// at every point.
st::ShardTensor laplacian(const st::ShardTensor& u, const Points& at) {
  const auto slopes = st::grad(st::sum(u), {at.x, at.y}, {.create_graph = true});
  return st::grad(st::sum(slopes[0]), {at.x}, {.create_graph = true})[0] +
         st::grad(st::sum(slopes[1]), {at.y}, {.create_graph = true})[0];
}

void solve(st::World& world) {
  const int64_t side = absl::GetFlag(FLAGS_points);
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  if (side < 1 || steps < 1)
    throw st::Error(st::ErrorCode::kInvalidArgument,
                    "pinn: --points and --steps have to be 1 or more");
  const st::DeviceMesh mesh(world, {-1},
                            {.backend = st::parse_backend(absl::GetFlag(FLAGS_backend))});
  Network network(mesh, absl::GetFlag(FLAGS_width));
  st::nn::Adam optimizer(network.parameters());
  const st::nn::Schedule rate = st::nn::cosine_schedule(0.02, steps);

  const Points training = cell_centers(mesh, side);
  const st::ShardTensor source = source_term(training);
  for (int64_t step = 0; step < steps; ++step) {
    const Points at = {training.x.detach().set_requires_grad(),
                       training.y.detach().set_requires_grad()};
    const st::ShardTensor residual = laplacian(network.solution(at), at) + source;
    const st::ShardTensor loss = st::mean(residual * residual);
    optimizer.zero_grad();
    loss.backward();
    optimizer.set_learning_rate(rate(step));
    optimizer.step();
    if (world.rank() == 0 && step % 100 == 0)
      absl::PrintF("step %d: loss %.3e\n", step, loss.item<double>());
  }

  const st::no_grad guard;
  const Points test = cell_centers(mesh, kTestSide);
  const st::ShardTensor u = network.solution(test);
  const st::ShardTensor exact = exact_solution(test);
  const auto error = (st::norm(u - exact) / st::norm(exact)).item<double>();
  const st::Tensor field = st::reshape(u, {kTestSide, kTestSide}).gather(/*dst=*/0);
  world.agree([&] {
    if (world.rank() != 0) return;
    st::save_npy(absl::GetFlag(FLAGS_output), field.to(st::Device::cpu()));
    absl::PrintF("relative error %.2e\nwrote %s\n", error, absl::GetFlag(FLAGS_output));
  });
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv,
      "usage: pinn [OPTIONS]\nTrains a physics-informed network to solve a Poisson problem.",
      solve);
}
