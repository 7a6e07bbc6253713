// These tests use walls as simulations do. core/walls_test.cc compares them with a plain model.

#include <array>
#include <cmath>
#include <complex>

#include "tests/support/allocations.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// The unit square with `cells` spacings along each side, on which exp(-2 t) sin(x + 0.3) cos(y +
// 0.2) solves the heat equation.
struct WalledSquare {
  // Returns the sine or the cosine factor, at points along the side or at one of its ends.
  static double factor(int dim, double at, bool is_slope = false) {
    if (dim == 0) return is_slope ? std::cos(at + 0.3) : std::sin(at + 0.3);
    return is_slope ? -std::sin(at + 0.2) : std::cos(at + 0.2);
  }

  double spacing() const { return 1.0 / static_cast<double>(cells); }
  bool has_nodes(int dim) const { return centering[dim] == Centering::kNode; }
  int64_t extent(int dim) const { return cells + (has_nodes(dim) ? 1 : 0); }
  double place(int dim, int64_t index) const {
    return (static_cast<double>(index) + (has_nodes(dim) ? 0 : 0.5)) * spacing();
  }

  ShardTensor solution(int64_t width = 0) const {
    const ShardSpec spec(mesh, {extent(0) + 2 * width, extent(1) + 2 * width}, {Shard(0)});
    return from_function<double>(spec, [&](const Shape& i) {
      return factor(0, place(0, i[0] - width)) * factor(1, place(1, i[1] - width));
    });
  }

  // Returns a wall that fits the solution, and notes its tensor.
  Edge wall(int dim, double at, bool is_neumann) {
    const double outward = is_neumann && at == 0 ? -1 : 1;
    const ShardTensor values =
        from_function<double>(ShardSpec(mesh, {extent(1 - dim)}, {Shard(0)}), [&](const Shape& i) {
          return outward * factor(dim, at, is_neumann) * factor(1 - dim, place(1 - dim, i[0]));
        });
    wall_values.push_back(values);
    const WallOptions options = {.centering = centering[dim], .spacing = spacing()};
    return is_neumann ? Neumann(values, options) : Dirichlet(values, options);
  }

  // Every pair of kinds meets in a corner.
  PerDimension<Edge> walls() {
    return {{wall(0, 0, false), wall(0, 1, true)}, {wall(1, 0, true), wall(1, 1, false)}};
  }

  double error_of_ghost_cells() {
    return max(abs(pad(solution(), {2, 2}, walls()) - solution(2))).item<double>();
  }

  double error_of_diffusion() {
    ShardTensor u = with_halo(solution(), {.width = {1, 1}, .boundary = walls()});
    ShardTensor next = empty_like(u);
    const int64_t steps = cells * cells / 8;
    const double decay = std::exp(-2 * 0.2 * spacing() * spacing());
    for (int64_t step = 0; step < steps; ++step) {
      stencil<double>(next, u, [](At<double> at) {
        return 0.2 * (at(0, 0) + at(-1, 0) + at(1, 0) + at(0, -1) + at(0, 1));
      });
      std::swap(u, next);
      for (ShardTensor& values : wall_values) values *= decay;
    }
    return max(abs(u - std::pow(decay, steps) * solution())).item<double>();
  }

  DeviceMesh mesh;
  int64_t cells;
  std::array<Centering, 2> centering;
  std::vector<ShardTensor> wall_values = {};
};

TEST_CASE("walls converge at second order on cells, nodes and staggered grids", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    using enum Centering;
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const std::array<Centering, 2> centering :
         {std::array{kCell, kCell}, {kNode, kNode}, {kNode, kCell}}) {
      for (const auto error :
           {&WalledSquare::error_of_ghost_cells, &WalledSquare::error_of_diffusion}) {
        WalledSquare coarse = {mesh, 16, centering};
        WalledSquare fine = {mesh, 32, centering};
        const double order = std::log2((coarse.*error)() / (fine.*error)());
        set_context("order " + std::to_string(order));
        EXPECT(std::abs(order - 2) < 0.15);
      }
    }
  });
}

TEST_CASE("walls give the ghost cells that the manual lists", "[ranks][devices]") {
  on_ranks({1, 2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kComplex128}) {
      const ShardTensor x = along(mesh, {1, 2, 4}, dtype);
      const auto check = [&](const Edge& edge, const Values& padded) {
        EXPECT_EQ(values_in(pad(x, {2}, edge)), padded);
        const Tensor own = with_halo(x, {.width = {2}, .boundary = {edge}}).local_with_halo();
        const auto first = padded.begin() + x.local_box().offset[0];
        EXPECT_EQ(own.to(Device::cpu()).astype(DType::kFloat64).to_vector<double>(),
                  Values(first, first + own.numel()));
      };
      const Centering nodes = Centering::kNode;
      check(OddReflect(), {-2, -1, 1, 2, 4, -4, -2});
      check(OddReflect({.centering = nodes}), {-4, -2, 1, 2, 4, -2, -1});
      check(Dirichlet(5), {8, 9, 1, 2, 4, 6, 8});
      check(Dirichlet(sum(astype(along(mesh, {2, 3}), DType::kInt32))), {8, 9, 1, 2, 4, 6, 8});
      check(Neumann(), {2, 1, 1, 2, 4, 4, 2});
      check(Neumann(4, {.spacing = 0.5}), {8, 3, 1, 2, 4, 6, 8});
      check(Neumann(4, {.centering = nodes, .spacing = 0.5}), {12, 6, 1, 2, 4, 6, 9});
    }
    const ShardTensor wave =
        pad(along(mesh, {1}, DType::kComplex64), {1}, Dirichlet(std::complex(0.0, 1.0)));
    EXPECT_EQ(values_in(imag(wave)), {2, 0, 2});
    EXPECT_EQ(values_in(pad(along(mesh, {1, 2}, DType::kInt8), {2}, Neumann())),
              {2, 1, 1, 2, 2, 1});

    const ShardTensor deposits = zeros_like(with_halo(
        along(mesh, {0, 0, 0, 0}), {.width = {1}, .boundary = {{Dirichlet(7), Neumann()}}}));
    const Tensor& cells = deposits.local_with_halo();
    if (world.rank() == 0) cells.slice(0, 0, 1).fill(3);
    if (world.rank() == world.size() - 1) cells.slice(0, cells.numel() - 1, cells.numel()).fill(5);
    accumulate_halo(deposits);
    EXPECT_EQ(values_in(deposits), {-3, 0, 0, 5});
  });
}

TEST_CASE("walls serve adopted arrays, beside kept cells and values behind a pointer", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    double lid = 0;
    const ShardTensor speed = from_local(borrow(&lid, {}), ShardSpec(mesh, {}, {Replicate()}));
    Values host(9, 1);
    const ShardTensor u = from_local_with_halo(
        borrow(host.data(), {3, 3}, {1, 3}), ShardSpec(mesh, {1, 1}, {Replicate()}),
        {.width = {1, 1}, .boundary = {{Keep(), OddReflect()}, Dirichlet(speed)}});
    for (const double now : {2, 5}) {
      lid = now;
      exchange_halo(u);
      EXPECT_EQ(u.local_with_halo().to_vector<double>(),
                {1, 1, 1, 2 * now - 1, 1, 2 * now - 1, 2 * now + 1, -1, 2 * now + 1});
    }
  });
}

TEST_CASE("a steady exchange with walls allocates nothing, and adds no message", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = zeros(ShardSpec(mesh, {8, 8}, {Shard(0)}));
    const Edge lid = Dirichlet(zeros(ShardSpec(mesh, {8}, {Shard(0)})));
    const auto messages_with = [&](const PerDimension<Edge>& boundary) {
      const ShardTensor u = with_halo(x, {.width = {1, 1}, .boundary = boundary});
      exchange_halo(u);
      const int64_t sent = world.traffic().messages_sent;
      const int64_t from_heap = heap_allocations();
      for (int step = 0; step < 10; ++step) exchange_halo(u);
      const int64_t heap_calls = heap_allocations() - from_heap;
      // Gloo itself takes a small object from the heap for each message.
      if (backend() == Backend::kMpi || world.size() == 1) EXPECT_EQ(heap_calls, 0);
      return world.traffic().messages_sent - sent;
    };
    EXPECT_EQ(messages_with({Neumann(1, {.spacing = 0.1}), {Dirichlet(1), lid}}),
              messages_with({Reflect(), Reflect()}));
  });
}

TEST_CASE("pad with walls fuses into one pass over the field and one round", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = full(ShardSpec(mesh, {16, 16}, {Shard(0)}), 1.0);
    const ShardTensor lid = full(ShardSpec(mesh, {16}, {Replicate()}), 2.0);
    for (const Edge& edge : {Neumann(), Dirichlet(1), Dirichlet(lid)}) {
      const FusionReport report;
      compile([&] {
        const ShardTensor padded = pad(x, {1, 1}, edge);
        const ShardTensor rows = slice(padded, 1, 1, -1);
        const ShardTensor columns = slice(padded, 0, 1, -1);
        return slice(rows, 0, 2) + slice(rows, 0, 0, -2) + slice(columns, 1, 2) +
               slice(columns, 1, 0, -2) - 4 * x;
      })();
      const std::string text = to_string(report);
      set_context(text);
      EXPECT_EQ(report.unfused(), 0);
      EXPECT_EQ(report.rounds(), 1);
      EXPECT_EQ(text.find("over [16, 16]"), text.rfind("over [16, 16]"));
      EXPECT_EQ(text.find("over [18, 18]"), std::string::npos);
    }
  });
}

TEST_CASE("a gradient keeps the wall that its step had", "[ranks][devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {1}).set_requires_grad();
    const ShardTensor lid = along(mesh, {2});
    const ShardTensor u = with_halo(x, {.width = {{1, 0}}, .boundary = {Dirichlet(lid)}});
    const auto ghost_squared = [&] {
      return local_map([](const auto& parts) { return slice(parts[0] * parts[0], 0, 0, 1); }, {u},
                       {.with_halo = true});
    };
    const ShardTensor first = ghost_squared();
    assign(lid, 5);
    sum(first + ghost_squared()).backward();
    EXPECT_EQ(values_in(x.grad()), {-2 * 3 - 2 * 9});
  });
}

TEST_CASE("bad walls throw on every rank, and the mesh stays usable", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = zeros(ShardSpec(mesh, {4, 1}, {Shard(0)}));
    const ShardTensor values = zeros(ShardSpec(mesh, {4}, {Shard(0)}));
    EXPECT_ERROR(pad(x, {1, 0}, Neumann(2)), "pad", "spacing 0", ".spacing = dx");
    EXPECT_ERROR(pad(x, {0, 1}, Neumann(values, {.spacing = -1})), "spacing -1");
    EXPECT_ERROR(pad(x, {1, 0}, Dirichlet(values)), "dimension 0", "[4]", "[1]");
    EXPECT_ERROR(pad(x, {0, 1}, Dirichlet(ShardTensor())), "undefined");
    EXPECT_ERROR(pad(x, {0, 1}, Dirichlet(astype(values, DType::kComplex64))), "complex64");
    EXPECT_ERROR(pad(x, {0, 1}, OddReflect({.centering = Centering::kNode})), "extent 1", "2");
    EXPECT_ERROR(pad(x, {0, 5000}, Neumann()), "5000", "smaller width");
    EXPECT_ERROR(pad(x, {1, 1}, {Neumann(), Neumann(), Neumann()}), "3 boundaries");
    EXPECT_ERROR(pad(astype(x, DType::kInt32), {1, 0}, Dirichlet(1)), "int32", "astype");
    const ShardTensor image = zeros(ShardSpec(mesh, {1, 1, 4}, {Replicate()}));
    EXPECT_ERROR(conv(image, image, {.padding = {1}, .edge = Neumann()}), "wall", "pad first");
    if (world.size() > 1) {
      const ShardSpec elsewhere(DeviceMesh(world, {1}, on_backend()), {}, {Replicate()});
      EXPECT_ERROR(pad(x, {1, 0}, Dirichlet(zeros(elsewhere))), "field's mesh");
    }

    values.set_requires_grad();
    const ShardTensor u = with_halo(x, {.width = {0, 1}, .boundary = {Keep(), Dirichlet(values)}});
    EXPECT_ERROR(accumulate_halo(u), "accumulate_halo", "wall of dimension 1", "detach()");
    EXPECT_ERROR(stencil<double>(empty_like(u), u, [](At<double> at) { return at(0, 1); }),
                 "stencil", "gradient");
    exchange_halo(u);
  });
}

}  // namespace
}  // namespace shardtensor::test
