#include "shardtensor/solvers/linear_system.h"

#include "shardtensor/solvers/node_walls.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kUnrecordedApply =
    "apply uses stencil, map, pointers or another call that has no derivative";

// Ranks that differ in any of these get an error at the first inner product.
uint64_t lineage_of_solve(KrylovMethod method, const ShardTensor& b, const SolverOptions& options) {
  return hash_of("solve", method, lineage_of(b), options.rtol, options.atol, options.max_iterations,
                 static_cast<bool>(options.preconditioner), options.must_converge, options.restart,
                 options.first_guess.defined() ? lineage_of(options.first_guess) : 0);
}

// Returns `map` less its value at 0. A solve can converge although `apply` adds a small constant,
// and that constant has no part in the solves for derivatives.
LinearMap without_constant_term(const VectorSpace& space, LinearMap map) {
  const ShardTensor zero = space.make_argument();
  zero.local().fill(0);
  const ShardTensor constant = space.make();
  VectorPass(space).scale(constant, 1, map(zero)).run();
  if (!(norm_of_vector(space, constant) > 0)) return map;
  return [&space, map, constant](const ShardTensor& x) {
    ShardTensor difference = space.make();
    VectorPass(space).add(difference, map(x), -1, constant).run();
    return difference;
  };
}

}  // namespace

LinearSystem::LinearSystem(KrylovMethod method, const LinearMap& apply, const ShardTensor& b,
                           const SolverOptions& options)
    : method_(method),
      space_(b, lineage_of_solve(method, b, options)),
      apply_{SolverFunction(SolverFunction::Role::kApply, apply, space_)},
      // `atol` has the units of `b`, which a derivative lacks.
      derivative_options_{
          .rtol = options.rtol == 0 && options.atol > 0 ? SolverOptions().rtol : options.rtol,
          .max_iterations = options.max_iterations,
          .must_converge = options.must_converge,
          .restart = options.restart} {
  if (options.preconditioner)
    preconditioner_.function.emplace(SolverFunction::Role::kPreconditioner, options.preconditioner,
                                     space_);
}

// A function that was not recorded stands in for its own adjoint.
LinearMap LinearSystem::Matrix::as_map(const VectorSpace& space, bool is_adjoint) {
  if (function) return std::ref(*function);
  if (!adjoint) return {};
  return [&space, map = is_adjoint ? *adjoint : adjoint->adjoint(space)](const ShardTensor& x) {
    return space.conformed(map(x));
  };
}

SolverResult LinearSystem::solve(const ShardTensor& b, const SolverOptions& options) {
  SolverResult result =
      run_cycles({method_, options},
                 {space_, apply_.as_map(space_, false), preconditioner_.as_map(space_, false)}, b,
                 space_.make_like(b));
  has_variables_ = apply_.function->has_variables();
  check_node_walls(*apply_.function, space_, result.x, options.first_guess.defined());
  return result;
}

void LinearSystem::record() {
  for (Matrix* matrix : {&apply_, &preconditioner_}) {
    if (!matrix->function) continue;
    matrix->adjoint = RecordedMap::adjoint_of(*matrix->function, space_);
    if (!matrix->adjoint) matrix->function->note_captures(MapSample::argument(space_));
  }
  if (!apply_.adjoint) sample_.emplace(space_, (*apply_.function)(MapSample::argument(space_)));
}

void LinearSystem::require_wall_derivatives() const {
  if (apply_.adjoint) return;
  fail_argument(
      "%s: the values of a wall of b need a gradient, but %s; read the ghost cells through "
      "local_map with the option with_halo, or give the wall their detach()",
      operation(), kUnrecordedApply);
}

// The gradient gets a copy of `x`, so that the program may write to the solution.
ShardTensor LinearSystem::apply_with_derivatives(const ShardTensor& x) {
  const ShardTensor copy = space_.make_like(x);
  VectorPass(space_).scale(copy, 1, x).run();
  ShardTensor product = apply_.function->with_derivatives(copy);
  if (!is_differentiated(product)) {
    fail_argument(
        "%s: only the first call of apply depended on a tensor that has a derivative; compute what "
        "it keeps from that call before the solve",
        operation());
  }
  return product;
}

void LinearSystem::end_call() {
  has_call_ended_ = true;
  for (Matrix* matrix : {&apply_, &preconditioner_}) {
    if (matrix->adjoint) matrix->function.reset();
  }
}

std::span<const GradEdge> LinearSystem::variables() const {
  return apply_.adjoint ? apply_.adjoint->variables() : std::span<const GradEdge>();
}

void LinearSystem::check_kept_apply(bool is_adjoint) {
  if (is_adjoint && method_ == KrylovMethod::kGmres) {
    fail_argument(
        "%s: its gradient needs the transpose of apply, but %s; write apply with operators, use cg "
        "if it is symmetric, or pass the detach() of b",
        operation(), kUnrecordedApply);
  }
  SolverFunction& apply = *apply_.function;
  const bool is_lost = apply.has_lost_captures();
  if (!is_lost && sample_->matches(MapSample(space_, apply(MapSample::argument(space_))))) return;
  // A tensor may have been destroyed on this rank alone.
  space_.spec().mesh().state().reject(
      {ErrorCode::kInvalidArgument,
       absl::StrFormat(
           "%s: %s, so its gradient has to call it again, but %s since the solve; "
           "capture by value and leave that unchanged, or write apply with operators",
           operation(), kUnrecordedApply,
           is_lost ? "a tensor that it uses has been destroyed" : "what it captures has changed")});
}

ShardTensor LinearSystem::solve_for_derivative(bool is_adjoint, const ShardTensor& right_side) {
  const ScopedValue is_recording(thread_context.is_recording, false);
  const ScopedValue<TangentLevel*> no_tangents(thread_context.tangent_level, nullptr);
  if (has_call_ended_ && apply_.function) check_kept_apply(is_adjoint);
  // The solution is the same without the preconditioner.
  if (preconditioner_.function && preconditioner_.function->has_lost_captures())
    preconditioner_.function.reset();
  // The adjoint is the cheaper to replay, and for `cg` it is the same matrix.
  is_adjoint |= method_ == KrylovMethod::kCg;
  const LinearMap apply = apply_.as_map(space_, is_adjoint);
  return run_cycles({method_, derivative_options_, /*is_for_derivative=*/true},
                    {space_, apply_.adjoint ? apply : without_constant_term(space_, apply),
                     preconditioner_.as_map(space_, is_adjoint)},
                    right_side, space_.make_argument())
      .x;
}

ShardTensor LinearSystem::product(bool is_adjoint, const ShardTensor& x) const {
  if (!apply_.adjoint) {
    fail_argument(
        "%s: %s, so there are no second derivatives by the tensors that it captures; write it with "
        "operators alone",
        operation(), kUnrecordedApply);
  }
  return is_adjoint ? (*apply_.adjoint)(x) : apply_.adjoint->adjoint(space_)(x);
}

}  // namespace shardtensor::internal
