// Factorisations and linear systems.

#include <algorithm>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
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

// Only the ranks that hold a bad matrix can tell.
ShardTensor agreed(const ShardSpec& spec, DType dtype, const char* problem,
                   absl::FunctionRef<Solution()> compute) {
  return from_part(spec, dtype, [&] {
    Solution solution = compute();
    std::vector<char> verdicts = {static_cast<char>(solution.is_valid)};
    if (std::ranges::any_of(spec.placements(), &Placement::is_shard))
      verdicts = gather_values(*spec.mesh().state().host_members(), operation(), verdicts[0]);
    if (std::ranges::count(verdicts, 0) != 0) throw_invalid_argument("a matrix is %s", problem);
    return std::move(solution.values);
  });
}

// With no `triangular`, for general matrices.
ShardTensor solution_of(const ShardTensor& matrices, const ShardTensor& sides,
                        std::optional<TriangularOptions> triangular) {
  require_square(matrices);
  if (sides.ndim() == 1) return squeeze(solution_of(matrices, unsqueeze(sides, 1), triangular), -1);
  const DType dtype =
      at_least_single(promote_types(inexact_dtype(matrices.dtype()), inexact_dtype(sides.dtype())));
  const ShardTensor a = converted_to(matrices, dtype);
  const ShardTensor b = converted_to(sides, dtype);
  const Arranged arranged = arrange(ShardingRule({"...nn", "...nk"}, "...nk"), std::array{a, b});
  const auto own_sides = [&] {
    return expanded(arranged.inputs[1], arranged.output.local_box().shape);
  };
  const ShardTensor x =
      triangular
          ? from_part(arranged.output, dtype,
                      [&] {
                        return solve_by_substitution(arranged.inputs[0], own_sides(),
                                                     triangular->upper, triangular->unit_diagonal);
                      })
          : agreed(arranged.output, dtype, "singular",
                   [&] { return solve_general(arranged.inputs[0], own_sides()); });
  record_all(operation(), {&x, 1}, std::array{a, b},
             std::array{a, needs_gradient(a) ? x : ShardTensor()},
             [triangular](const BackwardContext& from) {
               std::optional<TriangularOptions> turned = triangular;
               if (turned) turned->upper = !turned->upper;
               std::vector<ShardTensor> gradients = {
                   {}, solution_of(adjoint_of(from.saved[0]), from.gradient(), turned)};
               if (!from.wants(0)) return gradients;
               gradients[0] = -matmul(gradients[1], adjoint_of(from.saved[1]));
               const int64_t skipped = triangular && triangular->unit_diagonal ? 1 : 0;
               if (triangular)
                 gradients[0] =
                     triangular->upper ? triu(gradients[0], skipped) : tril(gradients[0], -skipped);
               return gradients;
             });
  return x;
}

}  // namespace

ShardTensor cholesky(const ShardTensor& a) {
  const OperatorCall call("cholesky", a);
  require_square(a);
  const ShardTensor matrices = converted_to(a, at_least_single(inexact_dtype(a.dtype())));
  const Arranged arranged = arrange(ShardingRule({"...nn"}, "...nn"), {&matrices, 1});
  const ShardTensor factor = tril(agreed(arranged.output, matrices.dtype(), "not positive definite",
                                         [&] { return cholesky_factor(arranged.inputs[0]); }));
  // As in PyTorch, the gradient is Hermitian: it is that among Hermitian matrices.
  return record(factor, {matrices}, {factor}, [](const BackwardContext& from, int) {
    const ShardTensor upper = adjoint_of(from.saved[0]);
    const ShardTensor product = matmul(upper, from.gradient());
    const ShardTensor lower = tril(product) + tril(product, -1);
    const ShardTensor left =
        solve_triangular(upper, (lower + adjoint_of(lower)) / 4, {.upper = true});
    return solve_triangular(upper, adjoint_of(left), {.upper = true});
  });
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
