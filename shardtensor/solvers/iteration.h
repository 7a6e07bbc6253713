#pragma once

// A solve is a series of *cycles*. Each starts from the true residual, and finds a correction by a
// recurrence, whose own idea of the residual is not trusted beyond the cycle.

#include <cstdint>

#include "shardtensor/solvers/solvers.h"
#include "shardtensor/solvers/vector_pass.h"

namespace shardtensor::internal {

enum class KrylovMethod : uint8_t { kCg, kGmres };

/// Holds the two functions of a solve. Each returns a vector that lasts until either is called
/// again, and may be its argument. The preconditioner may be empty.
struct KrylovOperators {
  const VectorSpace& space;
  LinearMap apply;
  LinearMap preconditioner;
};

/// Says what a cycle has to do. It solves for `residual / norm`, which has the norm 1, so that no
/// scale of the right-hand side makes its products overflow.
struct CycleTask {
  const ShardTensor& residual;
  double norm;
  /// The cycle ends once the norm of its residual has fallen to this.
  double target;
  int64_t most_iterations;
};

struct Cycle {
  enum class End : uint8_t { kAtTarget, kOutOfIterations, kBreakdown, kNotFinite };

  End end = End::kOutOfIterations;
  int64_t iterations = 0;
  /// This is undefined if the cycle took no step.
  ShardTensor correction = {};
};

Cycle run_cg_cycle(const KrylovOperators& operators, const CycleTask& task);
Cycle run_gmres_cycle(const KrylovOperators& operators, const CycleTask& task);

struct KrylovSolve {
  KrylovMethod method;
  /// The preconditioner in these options is ignored.
  const SolverOptions& options;
  /// Errors say this if the solve is for a derivative.
  bool is_for_derivative = false;
};

/// Solves for `b`, of any layout, in the vector `x`, and records no derivatives. Collective. The
/// values at the edges of the halo of `x` count as part of the right-hand side.
SolverResult run_cycles(const KrylovSolve& solve, const KrylovOperators& operators,
                        const ShardTensor& b, const ShardTensor& x);

}  // namespace shardtensor::internal
