#include "examples/cavity/pressure.h"

namespace cavity {
namespace {

// Every rank has all of a grid up to this side, since messages would cost more than its cells do.
constexpr int64_t kLargestReplicatedSide = 16;

double sum_of_neighbors(st::At<double> x, int j, int i) {
  return x(j - 1, i) + x(j + 1, i) + x(j, i - 1) + x(j, i + 1);
}

// Takes half of a red-black Gauss-Seidel sweep, in place.
void relax(const st::ShardTensor& x, const st::ShardTensor& b, int color) {
  st::for_each_cell({.color = color}, x, x, b, [](double& cell, st::At<double> at, double source) {
    cell = 0.25 * (source + sum_of_neighbors(at, 0, 0));
  });
}

// Sets each coarse cell to the sum of the residuals of its four fine cells.
void restrict_residual(const st::ShardTensor& coarse, const st::ShardTensor& x,
                       const st::ShardTensor& b) {
  st::stencil<double>(coarse, st::finer(x), st::finer(b),
                      [](st::At<double> at, st::At<double> source) {
                        const auto residual = [&](int j, int i) {
                          return source(j, i) + sum_of_neighbors(at, j, i) - 4 * at(j, i);
                        };
                        return residual(0, 0) + residual(0, 1) + residual(1, 0) + residual(1, 1);
                      });
}

// Returns the layouts of the grids, finest first. Each sharded one lies over the next coarser one.
std::vector<st::ShardSpec> grid_specs(const st::DeviceMesh& mesh, int64_t side) {
  std::vector<st::ShardSpec> specs;
  if (side > 2 && side % 2 == 0) specs = grid_specs(mesh, side / 2);
  const st::Shape shape = {side, side};
  if (side <= kLargestReplicatedSide) {
    specs.emplace(specs.begin(), mesh, shape, std::vector{st::Replicate(), st::Replicate()});
  } else if (specs.empty() || side / 2 <= kLargestReplicatedSide) {
    specs.emplace(specs.begin(), mesh, shape, std::vector{st::Shard(0), st::Shard(1)});
  } else {
    specs.insert(specs.begin(), st::aligned_spec(specs[0], shape));
  }
  return specs;
}

}  // namespace

PressureSolver::PressureSolver(const st::DeviceMesh& mesh, int64_t side) {
  const st::HaloOptions walls = {.width = {1, 1}, .boundary = {st::Neumann(0), st::Neumann(0)}};
  for (const st::ShardSpec& spec : grid_specs(mesh, side))
    levels_.push_back({st::with_halo(st::zeros(spec), walls), st::zeros(spec)});
  product_ = make_field();
}

// The sweeps after the correction mirror those before it, which makes the cycle symmetric.
const st::ShardTensor& PressureSolver::cycle(size_t level, const st::ShardTensor& b) const {
  const st::ShardTensor& x = levels_[level].x;
  st::for_each_cell(x, b, [](st::CellIndex<2> i, double& cell, double source) {
    // This is the red half of a sweep that starts from 0.
    cell = ((i[0] + i[1]) & 1) == 0 ? 0.25 * source : 0;
  });
  relax(x, b, 1);
  if (level + 1 < levels_.size()) {
    const st::ShardTensor& residual = levels_[level + 1].b;
    restrict_residual(residual, x, b);
    st::for_each_cell(x, st::coarser(cycle(level + 1, residual)),
                      [](double& cell, double correction) { cell += correction; });
  }
  relax(x, b, 1);
  relax(x, b, 0);
  return x;
}

st::SolverResult PressureSolver::solve(const st::ShardTensor& b) const {
  const auto apply = [this](const st::ShardTensor& x) {
    st::stencil<double>(
        product_, x, [](st::At<double> at) { return 4 * at(0, 0) - sum_of_neighbors(at, 0, 0); });
    return product_;
  };
  return st::cg(apply, b, {.rtol = 1e-4, .preconditioner = [this](const st::ShardTensor& r) {
                             return cycle(0, r);
                           }});
}

}  // namespace cavity
