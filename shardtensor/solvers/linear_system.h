#pragma once

#include <optional>
#include <span>

#include "shardtensor/solvers/iteration.h"
#include "shardtensor/solvers/recorded_map.h"

namespace shardtensor::internal {

/// A `LinearSystem` holds the matrix A of one call of a solver, and its preconditioner. The graph
/// of the solution keeps it, for the solves that derivatives need.
///
/// When `backward` runs, what the program's functions refer to may have changed or gone. So they
/// are replaced with `RecordedMap`s where that is possible, and are checked before each solve
/// otherwise.
///
/// The methods run inside an `OperatorCall`, and are collective.
class LinearSystem {
 public:
  LinearSystem(KrylovMethod method, const LinearMap& apply, const ShardTensor& b,
               const SolverOptions& options);
  LinearSystem(const LinearSystem&) = delete;
  LinearSystem& operator=(const LinearSystem&) = delete;

  const VectorSpace& space() const { return space_; }

  // The next five methods are for the solver's own call, in this order.

  /// Does the solve that the program has asked for, and records no derivatives.
  SolverResult solve(const ShardTensor& b, const SolverOptions& options);
  /// Gets ready for derivatives.
  void record();
  /// Throws if `apply` may read ghost cells in a way that the graph does not show.
  void require_wall_derivatives() const;
  /// Returns `apply(x)` with its derivatives by what `apply` captures.
  ShardTensor apply_with_derivatives(const ShardTensor& x);
  /// Drops the functions that were recorded.
  void end_call();

  /// Returns whether A depends on something that is being differentiated.
  bool has_variables() const { return has_variables_; }
  /// Returns the edges to those tensors that need gradients, if `apply` was recorded.
  std::span<const GradEdge> variables() const;

  /// Solves with A or its adjoint, and records no derivatives.
  ShardTensor solve_for_derivative(bool is_adjoint, const ShardTensor& right_side);
  /// Multiplies by A or its adjoint, with derivatives by both `x` and the variables.
  ShardTensor product(bool is_adjoint, const ShardTensor& x) const;

 private:
  struct Matrix {
    /// Returns an empty map if there is neither a function nor a record of one.
    LinearMap as_map(const VectorSpace& space, bool is_adjoint);

    std::optional<SolverFunction> function;
    std::optional<RecordedMap> adjoint = {};
  };

  void check_kept_apply(bool is_adjoint);

  KrylovMethod method_;
  VectorSpace space_;
  Matrix apply_;
  Matrix preconditioner_;
  SolverOptions derivative_options_;
  bool has_variables_ = false;
  bool has_call_ended_ = false;
  /// This is set if `apply` could not be recorded.
  std::optional<MapSample> sample_;
};

}  // namespace shardtensor::internal
