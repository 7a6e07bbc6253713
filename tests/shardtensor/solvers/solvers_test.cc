#include <memory>

#include "tests/shardtensor/solvers/grid_problem.h"

namespace shardtensor::test {
namespace {

ShardTensor shifted_laplacian(const ShardTensor& u) { return grid_operator(u, 0.5); }

TEST_CASE("cg and gmres solve on any layout and in any dtype", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    Random random(world.size());
    for (const DType dtype :
         {DType::kFloat32, DType::kFloat64, DType::kComplex64, DType::kComplex128}) {
      Arrangement side = Arrangement::random_mesh(random, world.size());
      const DeviceMesh mesh = side.mesh(world, backend());
      side.place_at_random(random, {5, 4}, /*allows_partial=*/false);
      const ShardTensor b = seeded_field(side.spec(mesh), 1, dtype);
      side.place_at_random(random, {5, 4}, /*allows_partial=*/false);
      const ShardSpec other = side.spec(mesh);
      set_context(to_string(b) + " and " + to_string(other));
      const double rtol = dtype == DType::kFloat32 || dtype == DType::kComplex64 ? 1e-4 : 1e-10;
      // An imaginary drift is Hermitian, and a real one is not.
      const auto check = [&](const auto& solve, std::complex<double> drift,
                             const SolverOptions& options) {
        const Scalar factor = drift.imag() != 0 ? Scalar(drift) : Scalar(drift.real());
        const auto [x, iterations, residual] = solve(
            [&](const ShardTensor& u) { return grid_operator(u, 0.5, factor).redistribute(other); },
            b, options);
        EXPECT(x.spec() == b.spec() && x.dtype() == dtype && !x.requires_grad());
        if (!mesh.is_member()) return;
        const double expected = plain_grid_residual(x, b, 0.5, drift);
        EXPECT(expected <= rtol && std::abs(residual - expected) < rtol / 100);
        EXPECT(iterations > 3 && iterations <= (options.restart < 20 ? 60 : 20));
      };
      const double imaginary = internal::is_complex(dtype) ? 0.2 : 0;
      check(cg, {0, imaginary}, {.rtol = rtol});
      check(gmres, {0.6, imaginary}, {.rtol = rtol});
      check(gmres, {0.6, imaginary}, {.rtol = rtol, .restart = 4});
    }
  });
}

TEST_CASE("a solve takes any number of dimensions, Partial tensors and any callable",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const auto solve : {cg, gmres}) {
      for (const Shape& shape : {Shape{}, Shape{0, 3}, Shape{1}, Shape{2, 3, 2, 3}, Shape{9001}}) {
        const ShardSpec spec(mesh, shape, {shape.empty() ? Replicate() : Shard(0)});
        const ShardTensor b = seeded_field(spec, 1);
        const SolverResult same =
            // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter)
            solve([](const auto& u) -> const ShardTensor& { return u; }, b, {});
        EXPECT(same.iterations == (shape.numel() != 0 ? 1 : 0) &&
               distance_between(same.x, b) < 1e-12);
        auto halves = [factor = std::make_unique<double>(-0.5)](const ShardTensor& u) {
          return *factor * u;
        };
        EXPECT(distance_between(solve(halves, b, {}).x, -2 * b) < 1e-12);
        EXPECT(distance_between(solve(std::move(halves), b, {}).x, -2 * b) < 1e-12);
      }
      const ShardTensor root = seeded_field(ShardSpec(mesh, {6, 6}, {Shard(0)}), 2);
      const ShardTensor matrix = matmul(transpose(root), root).redistribute({Shard(1)});
      const ShardTensor expected = seeded_field(ShardSpec(mesh, {6}, {Shard(0)}), 3);
      const auto multiply = [&](const ShardTensor& u) { return matmul(matrix, u); };
      const ShardTensor b = multiply(expected);
      EXPECT(b.placements()[0].is_partial());
      EXPECT(distance_between(solve(multiply, b, {.rtol = 1e-12}).x, expected) < 1e-8);

      const ShardTensor source = seeded_field(grid_spec(world), 4);
      const auto check = [&](const ShardTensor& x) {
        EXPECT(plain_grid_residual(x, source, 0.5) <= 1e-5);
      };
      check(solve(compile(shifted_laplacian), source, {}).x);
      check(compile([&] { return solve(shifted_laplacian, 1 * source, {}).x + 0; })());
      const auto by_columns = [](const ShardTensor& u) {
        return transpose(shifted_laplacian(transpose(u)));
      };
      check(solve(by_columns, source,
                  {.preconditioner = std::function<ShardTensor(const ShardTensor&)>()})
                .x);
    }
  });
}

TEST_CASE("a solve does not depend on the scale of b, which may be 0", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor b = seeded_field(grid_spec(world), 1);
    for (const auto solve : {cg, gmres}) {
      for (const double scale : {1e-200, 1e200})
        EXPECT(plain_grid_residual(solve(shifted_laplacian, scale * b, {}).x / scale, b, 0.5) <=
               1e-5);
      const SolverResult zero = solve(shifted_laplacian, 0 * b, {.first_guess = b});
      EXPECT(zero.iterations == 0 && zero.residual == 0 && values_in(zero.x) == Values(20));
    }
  });
}

TEST_CASE("a preconditioner, a first guess and atol save iterations", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const ShardSpec spec = grid_spec(world, {8, 6});
    const ShardTensor b = seeded_field(spec, 1);
    const ShardTensor k = exp(4 + 2 * seeded_field(spec, 2));
    const auto apply = [&](const ShardTensor& u) { return grid_operator(u, k); };
    for (const auto solve : {cg, gmres}) {
      const SolverResult result = solve(
          apply, b,
          {.rtol = 1e-10, .preconditioner = [&](const ShardTensor& r) { return r / (4 + k); }});
      EXPECT(result.iterations <= 12 && distance_between(apply(result.x), b) < 1e-9);
      EXPECT(solve(apply, b, {.max_iterations = 12, .must_converge = false}).residual > 1e-3);
      const SolverResult again = solve(apply, b, {.rtol = 1e-10, .first_guess = result.x});
      EXPECT(again.iterations == 0 && values_in(again.x) == values_in(result.x));
      EXPECT(solve(apply, b, {.atol = 100}).iterations == 0);
    }
  });
}

TEST_CASE("cg converges as fast with predicted norms as with measured ones", "[ranks]") {
  on_ranks({1}, [](World& world) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const ShardSpec spec = grid_spec(world, {20, 20});
      const ShardTensor k = exp(2 * seeded_field(spec, 2, dtype) - 3);
      const auto apply = [&](const ShardTensor& u) { return grid_operator(u, k); };
      const ShardTensor b = seeded_field(spec, 1, dtype);
      SolverOptions options = {.rtol = dtype == DType::kFloat32 ? 1e-6 : 1e-14};
      const int64_t predicted = cg(apply, b, options).iterations;
      options.preconditioner = [](const ShardTensor& r) { return r; };
      const int64_t measured = cg(apply, b, options).iterations;
      set_context(std::to_string(predicted) + " and " + std::to_string(measured) + " iterations");
      EXPECT(measured > 30 && predicted <= measured + measured / 10);
    }
  });
}

TEST_CASE("the walls of b are the boundary values of the solution", "[ranks]") {
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh square(world, {world.size() == 4 ? 2 : 1, -1}, on_backend());
    for (const ShardSpec& spec :
         {grid_spec(world, {3, 5}), ShardSpec(square, {3, 5}, {Shard(0), Shard(1)})}) {
      set_context(to_string(spec));
      const auto laplace = [](const ShardTensor& u) { return grid_stencil(empty_like(u), u, 0); };
      // Walls are exact for a plane, which solves Laplace's equation.
      const auto expect_plane = [&](const PerDimension<Edge>& walls, double along_row) {
        const ShardTensor plane = from_function<double>(
            spec, [&](const Shape& i) { return double(i[0]) + along_row * double(i[1]); });
        const ShardTensor b = with_halo(0 * plane, {.width = {1, 1}, .boundary = walls});
        for (const auto solve : {cg, gmres}) {
          EXPECT(distance_between(solve(laplace, b, {.rtol = 1e-12}).x, plane) < 1e-9);
          const SolverOptions options = {
              .rtol = 1e-12,
              .preconditioner = [](const ShardTensor& r) { return r / 4; },
              .first_guess = plane + 1};
          const ShardTensor x = solve(laplace, b, options).x;
          EXPECT(distance_between(x, plane) < 1e-9 && distance_between(laplace(x), b) < 1e-9);
        }
      };
      expect_plane({{Dirichlet(-0.5), Dirichlet(2.5)}, Neumann(0)}, 0);

      const ShardSpec line(spec.mesh(), {5}, std::vector(spec.placements().size(), Shard(0)));
      const ShardTensor values =
          from_function<double>(line, [](const Shape& i) { return 2 * double(i[0]) - 0.5; });
      const WallOptions unit = {.spacing = 1};
      expect_plane({{Dirichlet(values), Neumann(1, unit)},
                    {Neumann(-2, unit), Neumann(0 * sum(values) + 2, unit)}},
                   2);
    }
  });
}

TEST_CASE("a solve refuses a wall on nodes that a margin makes it ignore", "[ranks]") {
  on_ranks({1, 4}, [](World& world) {
    const ShardSpec spec = grid_spec(world, {6, 5});
    const auto interior = [](const ShardTensor& u) {
      ShardTensor out = zeros_like(u);
      for_each_cell({.margin = {1, 1}}, out, u, [](double& result, At<double> at) {
        result = 4 * at(0, 0) - at(-1, 0) - at(1, 0) - at(0, -1) - at(0, 1);
      });
      return out;
    };
    const WallOptions nodes = {.centering = Centering::kNode};
    const Edge zero = Dirichlet(0, nodes);
    const auto with_lid = [&](const ShardTensor& field, const Edge& lid) {
      return with_halo(field, {.width = {1, 1}, .boundary = {{zero, lid}, {zero, zero}}});
    };
    const ShardTensor lid = full(ShardSpec(spec.mesh(), {5}, {Shard(0)}), 2, DType::kFloat64);
    const ShardTensor g = from_function<double>(
        spec, [](const Shape& i) { return i[0] == 5 && i[1] % 4 != 0 ? 2.0 : 0.0; });
    const ShardTensor inside = from_function<double>(spec, [](const Shape& i) {
      return i[0] % 5 != 0 && i[1] % 4 != 0 ? double(i[0] * i[1]) : 0.0;
    });
    const ShardTensor b = interior(with_lid(inside + g, zero));

    for (const auto solve : {cg, gmres}) {
      for (const Edge& wall :
           {Dirichlet(2, nodes), Dirichlet(lid, nodes), Dirichlet(unsqueeze(lid, 0), nodes)}) {
        EXPECT_ERROR(solve(interior, with_lid(b, wall), {}), "end of dimension 0", "b - apply(g)");
        const SolverOptions from_g = {.rtol = 1e-12, .first_guess = g};
        EXPECT(distance_between(solve(interior, with_lid(b, wall), from_g).x, inside + g) < 1e-9);
      }
      EXPECT_ERROR(solve(interior, with_lid(b, Neumann(0, nodes)), {}), "Neumann wall");
      EXPECT_ERROR(solve(interior, with_lid(b, zero), {.first_guess = g}), "has no effect");
      const ShardTensor lifted = with_lid(b - interior(with_lid(g, zero)), zero);
      EXPECT(distance_between(solve(interior, lifted, {.rtol = 1e-12}).x, inside) < 1e-9);
    }

    // Without a margin, the nodes on the walls are unknowns like the others.
    const auto everywhere = [](const ShardTensor& u) { return grid_stencil(empty_like(u), u, 0); };
    const ShardTensor level =
        with_halo(0 * g, {.width = {1, 1}, .boundary = {Dirichlet(2, nodes), Neumann(0, nodes)}});
    EXPECT(distance_between(gmres(everywhere, level, {.rtol = 1e-12}).x, level + 2) < 1e-9);
  });
}

TEST_CASE("apply and the preconditioner get the halo of b, and may share a buffer", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const ShardTensor source = seeded_field(grid_spec(world, {7, 37}), 1);
    const ShardTensor b = with_halo(source, {.width = {1, 1}});
    const ShardTensor buffer = empty_like(b);
    const auto apply = [&](const ShardTensor& u) { return grid_stencil(buffer, u, 0.5); };
    // This approximate inverse is not symmetric.
    const auto smooth = [&](const ShardTensor& r) {
      stencil<double>(buffer, r,
                      [](At<double> at) { return 4.5 * at(0, 0) + at(-1, 0) + at(0, -1); });
      return ShardTensor(buffer);
    };
    for (const auto solve : {cg, gmres}) {
      const ShardTensor x =
          solve(apply, b, {.rtol = 1e-9, .max_iterations = 90, .preconditioner = smooth}).x;
      EXPECT(plain_grid_residual(x, b, 0.5) <= 1e-9 && distance_between(apply(x), b) < 1e-7);

      // The constant 3 solves Laplace's equation between edges of 3.
      const auto laplace = [&](const ShardTensor& u) { return grid_stencil(buffer, u, 0); };
      const ShardTensor walled =
          with_halo(0 * source, {.width = {1, 1}, .boundary = {Constant(3), Keep()}});
      walled.local_with_halo().select(1, 0).fill(3);
      walled.local_with_halo().select(1, -1).fill(3);
      EXPECT(distance_between(solve(laplace, walled, {.rtol = 1e-11}).x, full_like(source, 3)) <
             1e-8);

      const ShardTensor insulated = with_halo(
          source - mean(source), {.width = {1, 1}, .boundary = {ReplicateEdge(), ReplicateEdge()}});
      const ShardTensor pressure = solve(laplace, insulated, {.rtol = 1e-10}).x;
      EXPECT(distance_between(laplace(pressure), insulated) < 1e-8);
      EXPECT(std::abs(mean(pressure).item<double>()) < 1e-10);
    }
  });
}

TEST_CASE("apply may free memory that it has borrowed", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const ShardTensor b = seeded_field(grid_spec(world, {200, 200}), 1);
    const auto identity = compile([](const ShardTensor& u) { return 1 * u; });
    const auto doubles = [&](const ShardTensor& u) {
      Values cells = u.local().to_vector<double>();
      const ShardTensor borrowed = from_local(borrow(cells.data(), u.shape()), u.spec());
      const ShardTensor first = 1 * borrowed;
      const ShardTensor second = identity(borrowed);
      std::ranges::fill(cells, 0);
      return first + second;
    };
    EXPECT(distance_between(cg(doubles, b).x, b / 2) < 1e-12);
  });
}

TEST_CASE("a solve that fails throws on every rank, and the mesh stays usable",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor b = seeded_field(grid_spec(world), 1);
    const auto affine = [](const ShardTensor& u) { return shifted_laplacian(u) + 1; };
    const auto singular = [](const ShardTensor& u) { return u - mean(u); };
    const auto vanishing = [](const ShardTensor& u) { return 0 * u; };
    const auto not_a_number = [](const ShardTensor& u) { return u * std::nan(""); };
    for (const auto solve : {cg, gmres}) {
      EXPECT_ERROR(solve(shifted_laplacian, b, {.max_iterations = 2}), "after 2 iterations",
                   "relative residual is 0.", "max_iterations");
      EXPECT_ERROR(solve(shifted_laplacian, astype(b, DType::kFloat32), {.rtol = 1e-12}),
                   "stopped falling", "float32");
      const std::optional<Error> error = error_of([&] { solve(vanishing, b, {}); });
      EXPECT(error && error->code() == ErrorCode::kNoConvergence);
      EXPECT_ERROR(solve(affine, b, {.max_iterations = 8}), "not linear");
      EXPECT_ERROR(solve(singular, b + 1, {}), "range of a singular");
      EXPECT_ERROR(solve(vanishing, b, {}), "broke down", "residual is 1,");
      EXPECT_ERROR(solve(not_a_number, b, {}), "NaN");
      EXPECT_ERROR(solve(shifted_laplacian, b, {.preconditioner = not_a_number}), "NaN");
      EXPECT_ERROR(solve(shifted_laplacian, b / 0, {}), "infinity");
      const SolverResult early =
          solve(shifted_laplacian, b, {.max_iterations = 2, .must_converge = false});
      EXPECT(early.iterations == 2 &&
             std::abs(early.residual - plain_grid_residual(early.x, b, 0.5)) < 1e-12);
    }
  });
}

TEST_CASE("the solvers refuse bad arguments", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor b = seeded_field(grid_spec(world), 1);
    EXPECT_ERROR(cg({}, b), "cg: apply is empty");
    EXPECT_ERROR(cg(shifted_laplacian, {}), "undefined");
    EXPECT_ERROR(cg(shifted_laplacian, astype(b, DType::kInt32)), "astype");
    EXPECT_ERROR(cg(shifted_laplacian, b, {.rtol = -1}), "rtol is -1");
    EXPECT_ERROR(cg(shifted_laplacian, b, {.max_iterations = -1}), "max_iterations is -1");
    EXPECT_ERROR(gmres(shifted_laplacian, b, {.restart = 0}), "gmres: restart is 0");
    EXPECT_ERROR(cg(shifted_laplacian, b, {.first_guess = transpose(b)}), "first guess");
    EXPECT_ERROR(cg([](const ShardTensor& u) { return sum(u); }, b), "apply returned",
                 "same shape");
    EXPECT_ERROR(cg([](const ShardTensor& u) { return u * std::complex(0.0, 1.0); }, b), "complex");
    EXPECT_ERROR(cg([](const ShardTensor& u) { return u *= 2; }, b), "wrote to its argument");
    const ShardTensor reused = clone(b);
    EXPECT_ERROR(cg([&](const ShardTensor& u) { return assign(reused, u); }, reused), "wrote to b");
    EXPECT_ERROR(cg([](const ShardTensor& u) { return slice(u, 7, 0); }, b), "cg: slice");
    EXPECT(cg(shifted_laplacian, b).residual <= 1e-5);
  });
}

}  // namespace
}  // namespace shardtensor::test
