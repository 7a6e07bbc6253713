// An iteration of conjugate gradients makes three passes besides `apply`, and two all-reduces. A
// preconditioner adds one of each.

#include <cmath>
#include <utility>

#include "shardtensor/solvers/iteration.h"

namespace shardtensor::internal {

Cycle run_cg_cycle(const KrylovOperators& operators, const CycleTask& task) {
  using enum Traversal;
  const auto& [space, apply, preconditioner] = operators;
  ShardTensor residual = preconditioner ? space.make_argument() : space.make();
  ShardTensor earlier_residual = preconditioner ? space.make_argument() : residual;
  const ShardTensor direction = space.make_argument();

  VectorPass(space).scale(residual, 1 / task.norm, task.residual).run();
  ShardTensor preconditioned = preconditioner ? preconditioner(residual) : residual;
  double rho = VectorPass(space)
                   .scale(direction, 1, preconditioned)
                   .real_dot(residual, preconditioned)
                   .run(kBackward)[0]
                   .real();
  Cycle cycle;
  while (true) {
    double alpha = 0;
    double square = 0;
    {
      const ShardTensor product = apply(direction);
      const double curvature =
          VectorPass(space).real_dot(direction, product).run(kBackward)[0].real();
      alpha = rho / curvature;
      if (alpha == 0 || !std::isfinite(alpha)) {
        cycle.end =
            std::isfinite(rho + curvature) ? Cycle::End::kBreakdown : Cycle::End::kNotFinite;
        return cycle;
      }
      std::swap(residual, earlier_residual);
      square = VectorPass(space)
                   .add(residual, earlier_residual, -alpha, product)
                   .real_dot(residual, residual)
                   .run(kForward)[0]
                   .real();
    }
    // The residual of a definite system grows by at most the root of its condition number.
    if (!(square * space.epsilon() < 1)) {
      cycle.end = Cycle::End::kBreakdown;
      return cycle;
    }
    if (std::sqrt(square) <= task.target) cycle.end = Cycle::End::kAtTarget;
    const bool is_last =
        ++cycle.iterations == task.most_iterations || cycle.end == Cycle::End::kAtTarget;

    double beta = square / rho;
    if (!preconditioner) {
      rho = square;
    } else if (!is_last) {
      // This form of beta also suits a preconditioner that is not quite symmetric, or not constant.
      preconditioned = preconditioner(residual);
      const VectorPass::Products products = VectorPass(space)
                                                .real_dot(preconditioned, residual)
                                                .real_dot(preconditioned, earlier_residual)
                                                .run();
      beta = (products[0] - products[1]).real() / rho;
      rho = products[0].real();
    }
    VectorPass updates(space);
    if (cycle.correction.defined()) {
      updates.add(cycle.correction, cycle.correction, alpha, direction);
    } else {
      cycle.correction = space.make();
      updates.scale(cycle.correction, alpha, direction);
    }
    if (!is_last) updates.add(direction, preconditioned, beta, direction);
    updates.run(kBackward);
    if (is_last) return cycle;
  }
}

}  // namespace shardtensor::internal
