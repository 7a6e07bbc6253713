// This is flexible GMRES: it preconditions on the right, and keeps the preconditioned vectors. So
// it minimises the true residual, and the preconditioner need not be constant.

#include <cmath>
#include <vector>

#include "shardtensor/solvers/iteration.h"

namespace shardtensor::internal {
namespace {

using Numbers = std::vector<VectorPass::Number>;

// This class minimises the norm of `e1 - H y`, where the Hessenberg matrix H grows by columns.
// Givens rotations keep it triangular.
class HessenbergLeastSquares {
 public:
  // Appends a column that has `below` under its diagonal. Returns false, with nothing done, if it
  // is within `tolerance` of the span of the others.
  bool append(Numbers column, double below, double tolerance) {
    for (size_t row = 0; row < rotations_.size(); ++row) {
      const auto [cosine, sine] = rotations_[row];
      const VectorPass::Number upper = column[row];
      column[row] = std::conj(cosine) * upper + sine * column[row + 1];
      column[row + 1] = cosine * column[row + 1] - sine * upper;
    }
    const double length = std::hypot(std::abs(column.back()), below);
    if (!(length > tolerance)) return false;
    const Rotation& last =
        rotations_.emplace_back(Rotation{column.back() / length, below / length});
    column.back() = length;
    columns_.push_back(std::move(column));
    const VectorPass::Number rest = right_side_.back();
    right_side_.back() = std::conj(last.cosine) * rest;
    right_side_.push_back(-last.sine * rest);
    return true;
  }

  double residual() const { return std::abs(right_side_.back()); }

  Numbers solution() const {
    Numbers y(right_side_.begin(), right_side_.end() - 1);
    for (size_t column = y.size(); column-- > 0;) {
      y[column] /= columns_[column][column].real();
      for (size_t row = 0; row < column; ++row) y[row] -= columns_[column][row] * y[column];
    }
    return y;
  }

 private:
  struct Rotation {
    VectorPass::Number cosine;
    double sine;
  };

  std::vector<Numbers> columns_;
  std::vector<Rotation> rotations_;
  Numbers right_side_ = {1};
};

struct Orthogonalized {
  // These are the components of the vector along the basis.
  Numbers components;
  double norm_before;
  double norm_after;
};

// Sets `next` to the unit vector along the part of `vector` that is orthogonal to the basis. This
// is classical Gram-Schmidt, with two all-reduces. It subtracts a second time if rounding has left
// much.
Orthogonalized orthogonalize(const VectorSpace& space, const std::vector<ShardTensor>& basis,
                             const ShardTensor& vector, const ShardTensor& next) {
  const auto with_components = [&](VectorPass& pass, const ShardTensor& x) {
    for (const ShardTensor& unit : basis) pass.dot(unit, x);
    return pass.real_dot(x, x).run();
  };
  VectorPass measure(space);
  const VectorPass::Products first = with_components(measure, vector);
  VectorPass subtract(space);
  for (size_t i = 0; i < basis.size(); ++i)
    subtract.add(next, i == 0 ? vector : next, -first[i], basis[i]);
  const VectorPass::Products second = with_components(subtract, next);

  Numbers components(first.begin(), first.end() - 1);
  double square = second.back().real();
  double stray = 0;
  for (size_t i = 0; i < basis.size(); ++i) stray += std::norm(second[i]);
  VectorPass finish(space);
  if (stray > 0.01 * space.epsilon() * square) {
    square = std::max(square - stray, 0.0);
    for (size_t i = 0; i < basis.size(); ++i) {
      finish.add(next, next, -second[i], basis[i]);
      components[i] += second[i];
    }
  }
  finish.scale(next, 1 / std::sqrt(square), next).run();
  return {std::move(components), std::sqrt(first.back().real()), std::sqrt(square)};
}

}  // namespace

Cycle run_gmres_cycle(const KrylovOperators& operators, const CycleTask& task) {
  const auto& [space, apply, preconditioner] = operators;
  std::vector<ShardTensor> basis = {space.make_argument()};
  VectorPass(space).scale(basis[0], 1 / task.norm, task.residual).run();
  std::vector<ShardTensor> directions;
  HessenbergLeastSquares problem;
  Cycle cycle;
  while (cycle.end == Cycle::End::kOutOfIterations && cycle.iterations < task.most_iterations) {
    directions.push_back(preconditioner ? space.make_argument() : basis.back());
    if (preconditioner)
      VectorPass(space).scale(directions.back(), 1, preconditioner(basis.back())).run();
    const ShardTensor next = space.make_argument();
    auto [components, before, after] = orthogonalize(space, basis, apply(directions.back()), next);
    basis.push_back(next);
    ++cycle.iterations;
    const double noise = space.epsilon() * before;
    if (!std::isfinite(before)) {
      cycle.end = Cycle::End::kNotFinite;
    } else if (!problem.append(std::move(components), after, noise)) {
      cycle.end = Cycle::End::kBreakdown;
    } else if (problem.residual() <= task.target || after <= noise) {
      cycle.end = Cycle::End::kAtTarget;
    }
  }

  const Numbers weights = problem.solution();
  if (weights.empty()) return cycle;
  cycle.correction = space.make();
  VectorPass sum(space);
  sum.scale(cycle.correction, weights[0], directions[0]);
  for (size_t i = 1; i < weights.size(); ++i)
    sum.add(cycle.correction, cycle.correction, weights[i], directions[i]);
  sum.run();
  return cycle;
}

}  // namespace shardtensor::internal
