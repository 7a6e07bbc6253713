#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "shardtensor/solvers/iteration.h"

namespace shardtensor::internal {
namespace {

// Returns why a cycle cannot take a step of the length `rho / curvature`, if it cannot.
std::optional<Cycle::End> obstacle_to_step(double rho, double curvature) {
  if (!std::isfinite(rho + curvature)) return Cycle::End::kNotFinite;
  if (rho == 0 || !std::isfinite(rho / curvature)) return Cycle::End::kBreakdown;
  return std::nullopt;
}

// Returns why a cycle ends after an iteration that leaves a residual of this squared norm, if it
// does.
std::optional<Cycle::End> end_after_step(const VectorSpace& space, const CycleTask& task,
                                         int64_t iterations, double square) {
  // The residual of a definite system grows by at most the root of its condition number.
  if (!(square * space.epsilon() < 1)) return Cycle::End::kBreakdown;
  if (std::sqrt(square) <= task.target) return Cycle::End::kAtTarget;
  if (iterations == task.most_iterations) return Cycle::End::kOutOfIterations;
  return std::nullopt;
}

// An iteration makes two passes besides `apply`, each with one all-reduce. The first also predicts
// the norm of the next residual, so that the second can do all the updates.
Cycle run_plain_cg(const VectorSpace& space, const LinearMap& apply, const CycleTask& task) {
  // Below this, the last direction cannot be recovered accurately from the present one.
  constexpr double kLeastBeta = 0.1;
  const ShardTensor residual = space.make();
  const ShardTensor direction = space.make_argument();
  const ShardTensor correction = space.make();
  double rho = VectorPass(space)
                   .scale(residual, 1 / task.norm, task.residual)
                   .scale(direction, 1, residual)
                   .scale(correction, 0, residual)
                   .real_dot(residual, residual)
                   .run()[0]
                   .real();
  // Every second iteration leaves the correction alone, which saves reading and writing it. It then
  // lacks `postponed * (direction - residual)`, which is a multiple of the last direction.
  double postponed = 0;
  const auto catch_up = [&](VectorPass& pass, double alpha) {
    pass.add(correction, correction, postponed + alpha, direction);
    if (postponed != 0) pass.add(correction, correction, -postponed, residual);
    postponed = 0;
  };
  int64_t iterations = 0;
  std::optional<Cycle::End> end;
  while (!end) {
    const ShardTensor product = apply(direction);
    const VectorPass::Products sums =
        VectorPass(space).real_dot(direction, product).real_dot(product, product).run();
    end = obstacle_to_step(rho, sums[0].real());
    if (end) break;
    const double alpha = rho / sums[0].real();
    const double beta = std::max(alpha * sums[1].real() / sums[0].real() - 1, 0.0);
    VectorPass updates(space);
    if (postponed == 0 && beta >= kLeastBeta) {
      postponed = alpha / beta;
    } else {
      catch_up(updates, alpha);
    }
    rho = updates.add(residual, residual, -alpha, product)
              .add(direction, residual, beta, direction)
              .real_dot(residual, residual)
              .run()[0]
              .real();
    end = end_after_step(space, task, ++iterations, rho);
  }
  if (postponed != 0) {
    VectorPass last(space);
    catch_up(last, 0);
    last.run();
  }
  return {*end, iterations, correction};
}

// An iteration makes four passes besides the two functions, and three all-reduces.
Cycle run_preconditioned_cg(const KrylovOperators& operators, const CycleTask& task) {
  const auto& [space, apply, preconditioner] = operators;
  ShardTensor residual = space.make_argument();
  ShardTensor earlier_residual = space.make_argument();
  const ShardTensor direction = space.make_argument();
  const ShardTensor correction = space.make();
  VectorPass(space)
      .scale(residual, 1 / task.norm, task.residual)
      .scale(correction, 0, residual)
      .run();
  ShardTensor preconditioned = preconditioner(residual);
  double rho = VectorPass(space)
                   .scale(direction, 1, preconditioned)
                   .real_dot(residual, preconditioned)
                   .run()[0]
                   .real();
  for (int64_t iterations = 1;; ++iterations) {
    const ShardTensor product = apply(direction);
    const double curvature = VectorPass(space).real_dot(direction, product).run()[0].real();
    if (const auto end = obstacle_to_step(rho, curvature))
      return {*end, iterations - 1, correction};
    const double alpha = rho / curvature;
    std::swap(residual, earlier_residual);
    const double square = VectorPass(space)
                              .add(residual, earlier_residual, -alpha, product)
                              .real_dot(residual, residual)
                              .run()[0]
                              .real();
    VectorPass updates(space);
    updates.add(correction, correction, alpha, direction);
    if (const auto end = end_after_step(space, task, iterations, square)) {
      updates.run();
      return {*end, iterations, correction};
    }
    preconditioned = preconditioner(residual);
    const VectorPass::Products sums = VectorPass(space)
                                          .real_dot(preconditioned, residual)
                                          .real_dot(preconditioned, earlier_residual)
                                          .run();
    // This form of beta also suits a preconditioner that is not quite symmetric, or not constant.
    const double beta = (sums[0] - sums[1]).real() / rho;
    rho = sums[0].real();
    updates.add(direction, preconditioned, beta, direction).run();
  }
}

}  // namespace

Cycle run_cg_cycle(const KrylovOperators& operators, const CycleTask& task) {
  return operators.preconditioner ? run_preconditioned_cg(operators, task)
                                  : run_plain_cg(operators.space, operators.apply, task);
}

}  // namespace shardtensor::internal
