#pragma once

#include <shardtensor/shardtensor.h>

#include <vector>

namespace cavity {

namespace st = shardtensor;

/// Solves Poisson's equation on a square of cells with no flux through its walls. It uses conjugate
/// gradients, with one multigrid cycle as the preconditioner.
class PressureSolver {
 public:
  /// The mesh has two axes. The solver is fastest if 2 divides `side` many times.
  PressureSolver(const st::DeviceMesh& mesh, int64_t side);

  /// Returns a field of zeros, with the layout and the walls that `solve` needs.
  st::ShardTensor make_field() const { return st::zeros_like(levels_[0].x); }

  /// Returns the x at which 4 times each cell, less its four neighbours, is `b`. That sums to 0.
  st::SolverResult solve(const st::ShardTensor& b) const;

 private:
  // A level holds the unknowns and the right-hand side on one grid.
  struct Level {
    st::ShardTensor x;
    st::ShardTensor b;
  };

  const st::ShardTensor& cycle(size_t level, const st::ShardTensor& b) const;

  std::vector<Level> levels_;  // The finest comes first.
  st::ShardTensor product_;
};

}  // namespace cavity
