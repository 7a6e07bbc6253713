#include "shardtensor/solvers/solvers.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "shardtensor/core/halo_walls.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/solvers/implicit_derivatives.h"

namespace shardtensor {
namespace internal {
namespace {

void check_solver_arguments(const LinearMap& apply, const ShardTensor& b,
                            const SolverOptions& options) {
  if (!apply) throw_invalid_argument("apply is empty, so pass a function");
  if (!is_inexact(b.dtype()) || is_half(b.dtype()))
    throw_invalid_argument("b has to be float32, float64 or complex, so convert it with astype");
  if (!(options.rtol >= 0 && options.atol >= 0) || !std::isfinite(options.rtol + options.atol)) {
    throw_invalid_argument("rtol is %g and atol is %g, but both have to be finite and 0 or more",
                           options.rtol, options.atol);
  }
  if (options.max_iterations < 0)
    throw_invalid_argument("max_iterations is %d, but has to be 0 or more", options.max_iterations);
  if (options.restart < 1)
    throw_invalid_argument("restart is %d, but has to be 1 or more", options.restart);
  const ShardTensor& guess = options.first_guess;
  if (guess.defined() && (guess.shape() != b.shape() || !is_storable(guess.dtype(), b.dtype())))
    throw_invalid_argument("the first guess has to have the shape of b, and be real if that is");
}

bool has_differentiated_wall(const ShardTensor& field) {
  return std::ranges::any_of(faces_of(field.shared_state()->halo.get()),
                             [](const WallFace& face) { return is_differentiated(face.values); });
}

SolverResult solve_iteratively(const char* name, KrylovMethod method, const LinearMap& apply,
                               const ShardTensor& b, const SolverOptions& options) {
  const std::array operands = {b, options.first_guess};
  const OperatorCall call(name, std::span(operands).first(operands[1].defined() ? 2 : 1));
  check_solver_arguments(apply, b, options);
  const auto system = std::make_shared<LinearSystem>(method, apply, b, options);
  const uint64_t lineage_of_b = lineage_of(b);
  SolverResult result = system->solve(b, options);
  if (lineage_of(b) != lineage_of_b)
    throw_invalid_argument(
        "a function wrote to b during the solve; make its buffer with empty_like(b)");
  const bool walls_vary = has_differentiated_wall(b);
  if (!is_differentiated(b) && !system->has_variables() && !walls_vary) return result;

  system->record();
  if (walls_vary) system->require_wall_derivatives();
  const ShardTensor residual =
      system->has_variables() ? b - system->apply_with_derivatives(result.x) : b;
  result.x = with_implicit_derivatives(system, /*is_adjoint=*/false, result.x, residual);
  system->end_call();
  return result;
}

}  // namespace
}  // namespace internal

SolverResult cg(const LinearMap& apply, const ShardTensor& b, const SolverOptions& options) {
  return internal::solve_iteratively("cg", internal::KrylovMethod::kCg, apply, b, options);
}

SolverResult gmres(const LinearMap& apply, const ShardTensor& b, const SolverOptions& options) {
  return internal::solve_iteratively("gmres", internal::KrylovMethod::kGmres, apply, b, options);
}

}  // namespace shardtensor
