// This file defines factorisations and linear solvers.

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/local_primitive.h"
#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

ShardTensor adjoint_of(const ShardTensor& matrices) {
  return conjugated(transpose(matrices, -1, -2));
}

void require_square(const ShardTensor& a) {
  if (a.ndim() < 2 || a.shape()[a.ndim() - 1] != a.shape()[a.ndim() - 2])
    throw_invalid_argument("the matrices have to be square");
}

// Only the ranks that hold a bad matrix can tell, so they tell the others.
Tensor checked_on_all_ranks(Solution solution, const ShardSpec& spec, const char* problem) {
  const bool is_sharded = std::ranges::any_of(spec.placements(), &Placement::is_shard);
  if (is_sharded ? holds_on_any_member(spec.mesh(), !solution.is_valid) : !solution.is_valid)
    throw_invalid_argument("a matrix is %s", problem);
  return std::move(solution.values);
}

// This primitive solves a x = b. Without `triangular`, the matrices are general.
class Solve final : public LocalPrimitive {
 public:
  explicit Solve(std::optional<TriangularOptions> triangular) : triangular_(triangular) {}

  uint64_t hash() const override {
    return triangular_ ? hash_of("SolveTriangular", triangular_->upper, triangular_->unit_diagonal)
                       : hash_of("Solve");
  }

  ShardingRule sharding_rule(Inputs /*inputs*/) const override {
    return ShardingRule({"...nn", "...nk"}, "...nk");
  }

  Tensor run_local(Parts parts, const LocalResult& result) const override {
    const Tensor sides = expanded(parts[1], result.shape);
    if (!triangular_)
      return checked_on_all_ranks(solve_general(parts[0], sides), result.spec, "singular");
    return solve_by_substitution(parts[0], sides, triangular_->upper, triangular_->unit_diagonal);
  }

  bool saves_input(int input, WantedInputs /*wanted*/) const override { return input == 0; }
  bool saves_outputs(WantedInputs wanted) const override { return wanted[0]; }

  Tensors vjp(const BackwardContext& context) const override {
    std::optional<TriangularOptions> transposed = triangular_;
    if (transposed) transposed->upper = !transposed->upper;
    const ShardTensor of_sides =
        dispatch(Solve(transposed), std::array{adjoint_of(context.inputs[0]), context.gradient()});
    if (!context.wants(0)) return {{}, of_sides};
    return {part_read(-matmul(of_sides, adjoint_of(context.outputs[0]))), of_sides};
  }

  Tensors jvp(const ForwardContext& context) const override {
    const Tensors sides = sum_over_tangents(context, [&](int input) {
      const ShardTensor& tangent = context.tangents[input];
      return input == 0 ? -matmul(part_read(tangent), context.outputs[0]) : tangent;
    });
    return context.dispatch_on(std::array{context.inputs[0], sides[0]});
  }

 private:
  // Returns the matrices, with 0 for the elements that the solution does not depend on.
  ShardTensor part_read(const ShardTensor& matrices) const {
    if (!triangular_) return matrices;
    const int64_t skipped = triangular_->unit_diagonal ? 1 : 0;
    return triangular_->upper ? triu(matrices, skipped) : tril(matrices, -skipped);
  }

  std::optional<TriangularOptions> triangular_;
};

ShardTensor solution_of(const ShardTensor& matrices, const ShardTensor& sides,
                        std::optional<TriangularOptions> triangular) {
  require_square(matrices);
  if (sides.ndim() == 1) return squeeze(solution_of(matrices, unsqueeze(sides, 1), triangular), -1);
  const DType dtype =
      at_least_single(promote_types(inexact_dtype(matrices.dtype()), inexact_dtype(sides.dtype())));
  return dispatch(Solve(triangular),
                  std::array{converted_to(matrices, dtype), converted_to(sides, dtype)});
}

// Returns the lower triangle of the matrices, with half of their diagonal.
ShardTensor lower_half(const ShardTensor& matrices) {
  return (tril(matrices) + tril(matrices, -1)) / 2;
}

ShardTensor hermitian_part(const ShardTensor& matrices) {
  return (matrices + adjoint_of(matrices)) / 2;
}

// The result of this primitive is unset above the diagonal. As in PyTorch, its derivatives are
// those among Hermitian matrices.
class Cholesky final : public LocalPrimitive {
 public:
  uint64_t hash() const override { return hash_of("Cholesky"); }

  ShardingRule sharding_rule(Inputs /*inputs*/) const override {
    return ShardingRule({"...nn"}, "...nn");
  }

  Tensor run_local(Parts parts, const LocalResult& result) const override {
    return checked_on_all_ranks(cholesky_factor(parts[0]), result.spec, "not positive definite");
  }

  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor upper = adjoint_of(tril(context.outputs[0]));
    const ShardTensor inner = hermitian_part(lower_half(matmul(upper, context.gradient())));
    const ShardTensor left = solve_triangular(upper, inner, {.upper = true});
    return {solve_triangular(upper, adjoint_of(left), {.upper = true})};
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor lower = tril(context.outputs[0]);
    const ShardTensor left =
        solve_triangular(lower, hermitian_part(context.tangent()), {.upper = false});
    return {matmul(lower, lower_half(solve_triangular(lower, adjoint_of(left), {.upper = false})))};
  }
};

}  // namespace

ShardTensor cholesky(const ShardTensor& a) {
  const OperatorCall call("cholesky", a);
  require_square(a);
  return tril(dispatch(Cholesky(), converted_to(a, at_least_single(inexact_dtype(a.dtype())))));
}

ShardTensor solve(const Operand& a, const Operand& b) {
  const std::vector<ShardTensor> pair = on_one_mesh("solve", Operands{a, b});
  const OperatorCall call("solve", pair);
  return solution_of(pair[0], pair[1], std::nullopt);
}

ShardTensor solve_triangular(const Operand& a, const Operand& b, const TriangularOptions& options) {
  const std::vector<ShardTensor> pair = on_one_mesh("solve_triangular", Operands{a, b});
  const OperatorCall call("solve_triangular", pair);
  return solution_of(pair[0], pair[1], options);
}

}  // namespace shardtensor
