#include "tests/shardtensor/solvers/grid_problem.h"

namespace shardtensor::test {
namespace {

using SolveInputs = std::vector<ShardTensor>;

constexpr double kTightTolerance = 1e-12;

ShardTensor loss_of_solution(const ShardTensor& x) { return sum(real(x * conj(x)) + sin(real(x))); }

ShardTensor inner_product_of(const SolveInputs& a, const SolveInputs& b) {
  ShardTensor total = sum(real(conj(a[0]) * b[0]));
  for (size_t i = 1; i < a.size(); ++i) total = total + sum(real(conj(a[i]) * b[i]));
  return total;
}

// Compares the derivatives of `loss_of_solution(fn(point))` along a random direction with central
// differences, by reverse mode, by forward mode, and by each of those applied to each.
void check_solve_derivatives(const TensorFunction& fn, const SolveInputs& point,
                             bool checks_second = true) {
  SolveInputs direction;
  for (const ShardTensor& x : point)
    direction.push_back(seeded_field(x.spec(), 10 + direction.size(), x.dtype()));
  const auto moved = [&](double step) {
    SolveInputs x;
    for (size_t i = 0; i < point.size(); ++i)
      x.push_back((point[i] + step * direction[i]).set_requires_grad());
    return x;
  };
  const TensorFunction loss = [&](const SolveInputs& x) { return loss_of_solution(fn(x)); };
  const auto along_direction = [&](const ShardTensor& y, const SolveInputs& x, bool create_graph) {
    return inner_product_of(grad(y, x, {.create_graph = create_graph}), direction);
  };
  const auto difference_of = [&](const TensorFunction& f) {
    return (f(moved(1e-5)) - f(moved(-1e-5))) / 2e-5;
  };
  const auto expect_same = [](const ShardTensor& got, const ShardTensor& expected) {
    EXPECT(distance_between(got, expected) <= 1e-6 * distance_between(expected, 0 * expected));
  };
  const TensorFunction reverse = [&](const SolveInputs& x) {
    return along_direction(loss(x), x, false);
  };
  const TensorFunction forward = [&](const SolveInputs& x) {
    return jvp(loss, x, direction).tangent;
  };
  const ShardTensor slope = difference_of(loss);
  expect_same(reverse(moved(0)), slope);
  expect_same(forward(point), slope);
  if (!checks_second) return;

  const ShardTensor curvature = difference_of(reverse);
  const SolveInputs x = moved(0);
  expect_same(along_direction(along_direction(loss(x), x, true), x, false), curvature);
  expect_same(along_direction(forward(x), x, false), curvature);
  expect_same(jvp(reverse, x, direction).tangent, curvature);
  expect_same(jvp(forward, point, direction).tangent, curvature);
}

TEST_CASE("derivatives of a solve reach b and what apply captures", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    Random random(5);
    for (const bool is_cg : {true, false}) {
      Arrangement side = Arrangement::random_mesh(random, world.size());
      const DeviceMesh mesh = side.mesh(world, backend());
      side.place_at_random(random, {3, 2}, /*allows_partial=*/false);
      const ShardSpec spec = side.spec(mesh);
      set_context(to_string(spec));
      // All that the functions refer to has gone by the time of the gradient. They capture a leaf,
      // and a tensor that was computed from it.
      const auto solved = [&](const SolveInputs& in) {
        const ShardTensor k = exp(in[1]);
        const Scalar drift = is_cg ? Scalar(0) : Scalar(std::complex(0.6, 0.2));
        const auto apply = [&](const ShardTensor& u) {
          return grid_operator(u, k + in[1] * in[1], drift);
        };
        const auto jacobi = [&](const ShardTensor& r) { return r / (4 + k); };
        const SolverOptions options = {
            .rtol = kTightTolerance, .preconditioner = jacobi, .first_guess = k};
        return (is_cg ? cg : gmres)(apply, in[0], options).x;
      };
      check_solve_derivatives(solved,
                              {seeded_field(spec, 1, is_cg ? DType::kFloat64 : DType::kComplex128),
                               seeded_field(spec, 2)});
    }
  });
}

TEST_CASE("a solve has derivatives inside compile and checkpoint, with buffers, and for b = 0",
          "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec = grid_spec(world, {3, 2});
    const SolveInputs point = {seeded_field(spec, 1), seeded_field(spec, 2)};
    const TensorFunction solved = [&](const SolveInputs& in) {
      const ShardTensor buffer = zeros(spec);
      const auto apply = [&](const ShardTensor& u) {
        assign(buffer, u);
        return grid_operator(buffer, in[1] * in[1]);
      };
      // The solution may be overwritten.
      ShardTensor x = cg(compile(apply), in[0], {.rtol = kTightTolerance}).x;
      EXPECT(!buffer.requires_grad());
      return x *= 2;
    };
    check_solve_derivatives(compile(solved), point, /*checks_second=*/false);
    check_solve_derivatives([&](const SolveInputs& in) { return checkpoint(solved, in); }, point,
                            /*checks_second=*/false);
    check_solve_derivatives(solved, {0 * point[0], point[1]});
  });
}

TEST_CASE("a solve has derivatives for Partial tensors, halos and a singular matrix", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec = grid_spec(world, {4, 4});
    const SolveInputs point = {seeded_field(spec, 1), seeded_field(spec, 2)};
    const auto dense = [](const SolveInputs& in) {
      const auto apply = [&](const ShardTensor& u) { return matmul(transpose(in[1]), u); };
      return gmres(apply, sum(in[0], 0), {.rtol = kTightTolerance}).x;
    };
    check_solve_derivatives(dense, point);
    const auto periodic = [](const SolveInputs& in) {
      const auto apply = [](const ShardTensor& u) { return grid_stencil(empty_like(u), u, 0); };
      const ShardTensor b =
          with_halo(in[0] - mean(in[0]), {.width = {1, 1}, .boundary = {Periodic(), Periodic()}});
      const ShardTensor x = cg(apply, b, {.rtol = kTightTolerance}).x;
      return x - mean(x);
    };
    check_solve_derivatives(periodic, {point[0]});
  });
}

TEST_CASE("derivatives of a solve reach the walls of b, or it throws", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec = grid_spec(world, {4, 2});
    const SolveInputs point = {seeded_field(ShardSpec(spec.mesh(), {2}, {Shard(0)}), 1),
                               seeded_field(ShardSpec(spec.mesh(), {4}, {Shard(0)}), 2),
                               seeded_field(spec, 3)};
    const auto walled = [](const SolveInputs& in) {
      return with_halo(in[2], {.width = {1, 1},
                               .boundary = {{Dirichlet(in[0]), Dirichlet(1.0)},
                                            Neumann(in[1], {.spacing = 0.5})}});
    };
    const auto by_local_map = [](const ShardTensor& u) {
      const auto laplace = [](const SolveInputs& parts) {
        return slice(slice(grid_operator(parts[0], 0), 0, 1, -1), 1, 1, -1);
      };
      return local_map(laplace, {u}, {.with_halo = true});
    };
    const auto by_stencil = [](const ShardTensor& u) { return grid_stencil(empty_like(u), u, 0); };
    // This hides the walls from the graph, as `exchange_halo` and a loop over pointers do.
    const auto unseen = [&](const ShardTensor& u) {
      const no_grad guard;
      return by_stencil(u);
    };
    for (const auto solve : {cg, gmres}) {
      const auto solved = [&](const SolveInputs& in) {
        return solve(by_local_map, walled(in), {.rtol = kTightTolerance}).x;
      };
      check_solve_derivatives(solved, point);
      check_solve_derivatives(
          [&](const SolveInputs& in) { return solved({in[0], point[1], point[2]}); }, {point[0]},
          /*checks_second=*/false);

      const ShardTensor b = walled({(1 * point[0]).set_requires_grad(), point[1], point[2]});
      EXPECT_ERROR(solve(by_stencil, b, {}), "gradient", "detach()");
      EXPECT_ERROR(solve(unseen, b, {}), "a wall of b", "local_map");
    }
    const auto by_source = [&](const SolveInputs& in) {
      return cg(by_stencil, walled({point[0], point[1], in[0]}), {.rtol = kTightTolerance}).x;
    };
    check_solve_derivatives(by_source, {point[2]});
  });
}

TEST_CASE("a small constant that apply adds does not reach the derivatives", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor b = seeded_field(grid_spec(world), 1).set_requires_grad();
    const ShardTensor weights = 1e-8 * seeded_field(b.spec(), 2);
    const auto affine = [](const ShardTensor& u) { return 2 * u + 1e-8; };
    cg(affine, b).x.backward(weights);
    EXPECT(distance_between(b.grad(), weights / 2) < 1e-12);
  });
}

TEST_CASE("a solve has third derivatives", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const ShardSpec spec = grid_spec(world, {1});
    const ShardTensor k = full(spec, 2.0).set_requires_grad();
    ShardTensor y = gmres([&](const ShardTensor& u) { return k * k * u; }, k).x;
    for (const double expected : {-1. / 4, 2. / 8, -6. / 16}) {
      y = grad(sum(y), {k}, {.create_graph = true})[0];
      EXPECT(std::abs(values_in(y)[0] - expected) < 1e-12);
    }
  });
}

TEST_CASE("backward uses apply as it was in the solve, and does not call it", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec = grid_spec(world);
    const ShardTensor b = seeded_field(spec, 1).set_requires_grad();
    const ShardTensor weights = seeded_field(spec, 2);
    for (const auto solve : {cg, gmres}) {
      double shift = 0.25;
      ShardTensor k = full(spec, 0.25);
      int calls = 0;
      const auto apply = [&](const ShardTensor& u) {
        ++calls;
        return grid_operator(u, k) + shift * u;
      };
      const ShardTensor x = solve(apply, b, {.rtol = kTightTolerance}).x;
      shift = 7;
      k = full(spec, 9.0);
      calls = 0;
      b.clear_grad();
      x.backward(weights);
      EXPECT(calls == 0 && plain_grid_residual(b.grad(), weights, 0.5) < 1e-11);

      const ShardTensor later = solve(apply, b, {}).x;
      k += 1;
      EXPECT_ERROR(later.backward(weights), "overwritten");

      calls = 0;
      const auto fills_once = [&](const ShardTensor& u) {
        if (calls == 0) assign(k, b * b);
        return apply(u);
      };
      EXPECT_ERROR(solve(fills_once, weights, {}), "only the first call");
    }
  });
}

TEST_CASE("an apply with no derivative of its own is called again, or is refused", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec = grid_spec(world);
    const ShardTensor b = seeded_field(spec, 1).set_requires_grad();
    const ShardTensor weights = seeded_field(spec, 2);
    const ShardTensor padded = with_halo(weights, {.width = {1, 1}});
    ShardTensor out = empty(spec);
    double k = 0.5;
    const auto by_stencil = [&](const ShardTensor& u) {
      return grid_stencil(out, assign(padded, u), k);
    };
    const auto expect_gradient = [&](const ShardTensor& x) {
      EXPECT(plain_grid_residual(grad(sum(x * weights), {b})[0], weights, 0.5) < 1e-11);
    };
    expect_gradient(cg(by_stencil, b, {.rtol = kTightTolerance, .preconditioner = by_stencil}).x);
    // The graph of this function shows only a part of it.
    const auto in_part = [](const ShardTensor& u) {
      return grid_operator(u, 0) + 0.5 * u.detach();
    };
    expect_gradient(cg(in_part, b, {.rtol = kTightTolerance}).x);
    EXPECT_ERROR(gmres(in_part, b).x.backward(weights), "gmres", "transpose", "operators");
    const auto solved = [&](const ShardTensor& source) {
      return gmres(by_stencil, source, {.rtol = kTightTolerance}).x;
    };
    EXPECT(plain_grid_residual(jvp(solved, b.detach(), weights).tangent, weights, 0.5) < 1e-11);

    const TensorFunction with_a_variable = [&](const SolveInputs& in) {
      return cg([&](const ShardTensor& u) { return by_stencil(u) + in[1] * in[1] * u; }, in[0],
                {.rtol = kTightTolerance})
          .x;
    };
    check_solve_derivatives(with_a_variable, {b.detach(), weights}, /*checks_second=*/false);
    const SolveInputs leaves = {b, b};
    EXPECT_ERROR(grad(sum(with_a_variable(leaves)), {b}, {.create_graph = true}),
                 "no second derivatives");

    const ShardTensor x = cg(by_stencil, b).x;
    const auto by_operators = [](const ShardTensor& u) { return grid_operator(u, 0.5); };
    const ShardTensor preconditioned =
        cg(by_operators, b, {.rtol = kTightTolerance, .preconditioner = by_stencil}).x;
    k = 0.5001;
    EXPECT_ERROR(x.backward(weights), "cg", "has changed since the solve");
    out = {};
    EXPECT_ERROR(x.backward(weights), "has been destroyed");
    expect_gradient(preconditioned);
  });
}

TEST_CASE("apply may take derivatives itself, as in Newton's method", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor x = seeded_field(grid_spec(world), 1).set_requires_grad();
    const ShardTensor slope = grad(sum(exp(x)), {x}, {.create_graph = true})[0];
    const auto hessian = [&](const ShardTensor& v) {
      return grad(sum(slope * v), {x}, {.retain_graph = true})[0];
    };
    const auto jacobian = [&](const ShardTensor& v) {
      return jvp([](const ShardTensor& p) { return exp(p); }, x.detach(), v).tangent;
    };
    EXPECT(distance_between(cg(hessian, slope.detach(), {.rtol = 1e-10}).x, full_like(x, 1)) <
           1e-7);
    EXPECT(distance_between(gmres(jacobian, slope.detach(), {.rtol = 1e-10}).x, full_like(x, 1)) <
           1e-7);
  });
}

}  // namespace
}  // namespace shardtensor::test
