#include "shardtensor/solvers/iteration.h"

#include <algorithm>
#include <cmath>
#include <string>

namespace shardtensor::internal {
namespace {

// A cycle that ends early has to leave at most this much of the residual, or no other follows it.
constexpr double kLeastProgress = 0.9;

enum class SolveFailure : uint8_t { kNone, kOutOfIterations, kStalled, kBreakdown, kNotFinite };

// Returns why no cycle should follow one that has left this `fraction` of the true residual.
SolveFailure failure_after(Cycle::End end, double fraction) {
  if (end == Cycle::End::kNotFinite) return SolveFailure::kNotFinite;
  if (fraction < (end == Cycle::End::kOutOfIterations ? 1 : kLeastProgress))
    return SolveFailure::kNone;
  return end == Cycle::End::kBreakdown ? SolveFailure::kBreakdown : SolveFailure::kStalled;
}

bool is_nonzero_at_zero(const KrylovOperators& operators) {
  const ShardTensor zero = operators.space.make_argument();
  zero.local().fill(0);
  return norm_of_vector(operators.space, operators.apply(zero)) > 0;
}

std::string explain(SolveFailure failure, KrylovMethod method, const KrylovOperators& operators) {
  if (failure == SolveFailure::kNotFinite) {
    return "it met a NaN or an infinity; check b, the first guess, and what apply and the "
           "preconditioner return";
  }
  if (is_nonzero_at_zero(operators)) {
    return "apply does not give 0 for 0, so it is not linear; move its constant part, such as "
           "values at walls, into b";
  }
  const bool is_cg = method == KrylovMethod::kCg;
  const std::string needs =
      std::string(is_cg ? "apply and the preconditioner are symmetric and definite (or use gmres), "
                          "and that "
                        : "") +
      "the right-hand side is in the range of a singular apply";
  if (failure == SolveFailure::kBreakdown) return "it broke down; check that " + needs;
  if (failure == SolveFailure::kOutOfIterations)
    return "it reached max_iterations; raise that, add a preconditioner, or check that " + needs;
  return absl::StrFormat(
      "the residual has stopped falling, perhaps at the rounding error of %s; raise rtol%s, or "
      "check that %s",
      to_string(operators.space.dtype()), is_cg ? "" : " or restart", needs);
}

// Holds the true residual of an iterate.
struct TrueResidual {
  void compute(const KrylovOperators& operators, const ShardTensor& b, const ShardTensor& x) {
    const ShardTensor product = operators.apply(x);
    vector = operators.space.make();
    VectorPass(operators.space).add(vector, b, -1, product).run();
    norm = norm_of_vector(operators.space, vector);
  }

  ShardTensor vector;
  double norm = 0;
};

}  // namespace

SolverResult run_cycles(const KrylovSolve& solve, const KrylovOperators& operators,
                        const ShardTensor& b, const ShardTensor& x) {
  const VectorSpace& space = operators.space;
  const SolverOptions& options = solve.options;
  const ShardTensor right_side = space.conformed(b);
  x.local().fill(0);
  TrueResidual residual = {right_side, space.has_halo() ? 0 : norm_of_vector(space, right_side)};
  // So every solve calls `apply`, whose checks and derivatives matter even if `b` is 0.
  if (residual.norm == 0) residual.compute(operators, right_side, x);
  const double reference = residual.norm;
  if (options.first_guess.defined()) {
    // Ranks outside the mesh find that the reference is 0, but have to take part in a move.
    const ShardTensor guess = space.conformed(options.first_guess);
    if (reference != 0) {
      VectorPass(space).scale(x, 1, guess).run();
      residual.compute(operators, right_side, x);
    }
  }

  const double target = std::max(options.rtol * reference, options.atol);
  const bool is_cg = solve.method == KrylovMethod::kCg;
  const auto has_converged = [&] {
    return residual.norm <= target && std::isfinite(residual.norm);
  };
  int64_t iterations = 0;
  Cycle::End last_end = Cycle::End::kOutOfIterations;
  SolveFailure failure = SolveFailure::kNone;
  while (!has_converged()) {
    const int64_t left = options.max_iterations - iterations;
    if (left == 0) failure = SolveFailure::kOutOfIterations;
    if (!std::isfinite(residual.norm)) failure = SolveFailure::kNotFinite;
    if (failure != SolveFailure::kNone) break;
    // A recurrence that has drifted from the true residual has to aim beyond the target next time.
    const double before = residual.norm;
    const double aim = std::min(target / before, last_end == Cycle::End::kAtTarget ? 0.5 : 1);
    const CycleTask task = {residual.vector, before, std::max(aim, space.epsilon()),
                            is_cg ? left : std::min(left, options.restart)};
    const Cycle cycle = is_cg ? run_cg_cycle(operators, task) : run_gmres_cycle(operators, task);
    iterations += cycle.iterations;
    last_end = cycle.end;
    if (cycle.correction.defined()) {
      VectorPass(space).add(x, x, before, cycle.correction).run();
      residual.compute(operators, right_side, x);
    }
    failure = failure_after(cycle.end, residual.norm / before);
  }
  const double relative = reference != 0 ? residual.norm / reference : 0;
  if (!has_converged() && options.must_converge) {
    fail(ErrorCode::kNoConvergence,
         "%s: %s did not converge: after %d iterations the relative residual is %.3g, and %.3g is "
         "wanted; %s",
         operation(), solve.is_for_derivative ? "the solve for a derivative" : "the solve",
         iterations, relative, std::max(options.rtol, options.atol / reference),
         explain(failure, solve.method, operators));
  }
  return {x, iterations, relative};
}

}  // namespace shardtensor::internal
