// These tests cover second and forward derivatives beyond the rows of the table of operators.

#include <cmath>
#include <functional>

#include "tests/support/reference.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using List = std::vector<ShardTensor>;

ShardTensor doubles_along(const DeviceMesh& mesh, const Values& values) {
  return along(mesh, values, DType::kFloat64);
}

void expect_near(const ShardTensor& got, const Values& expected, double tolerance = 1e-12) {
  if (!got.mesh().is_member()) return;
  const Values values = values_in(got);
  double largest = 1;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  const auto is_near = [&](double a, double b) { return std::abs(a - b) <= tolerance * largest; };
  const bool are_near = std::ranges::equal(values, expected, is_near);
  EXPECT(are_near);
  if (!are_near) EXPECT_EQ(values, expected);
}

// Compares the derivatives of `fn` with central differences of its values and first gradients,
// which other tests hold to plain loops. Those gradients come from the fused kernels.
class DerivativeCheck {
 public:
  DerivativeCheck(const World& world, uint64_t seed)
      : random_(seed),
        side_(Arrangement::random_mesh(random_, world.size())),
        mesh_(side_.mesh(world, backend())) {}

  const DeviceMesh& mesh() const { return mesh_; }

  void operator()(const std::string& name, const std::vector<Shape>& shapes,
                  const TensorFunction& fn, DType dtype = DType::kFloat64) {
    List point;
    List direction;
    std::string context = name;
    for (const Shape& shape : shapes) {
      point.push_back(drawn(shape, dtype).set_requires_grad());
      direction.push_back(drawn(shape, dtype));
      context += "\n" + to_string(point.back());
    }
    const auto gradients_at = [&](const List& x, bool create_graph) {
      const ShardTensor y = fn(x);
      return grad(sum(real(y * conj(y)) + sin(real(y))), x, {.create_graph = create_graph});
    };
    // The points keep their layout, on which the value of `accumulate_halo` depends.
    const auto moved = [&](double step) {
      List x;
      for (size_t index = 0; index < point.size(); ++index) {
        const ShardTensor shifted = point[index] + step * direction[index];
        x.push_back(shifted.redistribute(point[index].spec()).detach().set_requires_grad());
      }
      return x;
    };
    const auto expect_difference = [&](const ShardTensor& got, const ShardTensor& ahead,
                                       const ShardTensor& behind) {
      const ShardTensor difference = (ahead - behind) / (2 * kStep);
      for (const auto part : {real, imag}) {
        const ShardTensor expected = part(difference, {});
        expect_near(part(got, {}), mesh_.is_member() ? values_in(expected) : Values(), 1e-6);
      }
    };

    set_context("the tangent of " + context);
    expect_difference(jvp(fn, point, direction).tangent, fn(moved(kStep)), fn(moved(-kStep)));

    set_context("the Hessian of " + context);
    const List ahead = gradients_at(moved(kStep), false);
    const List behind = gradients_at(moved(-kStep), false);
    const List gradients = gradients_at(point, true);
    ShardTensor slope = real(sum(conj(gradients[0]) * direction[0]));
    for (size_t index = 1; index < point.size(); ++index)
      slope = slope + real(sum(conj(gradients[index]) * direction[index]));
    const List reverse = grad(slope, point);
    const List forward =
        jvp([&](const List& x) { return gradients_at(x, false); }, point, direction).tangent;
    for (size_t index = 0; index < point.size(); ++index) {
      expect_difference(reverse[index], ahead[index], behind[index]);
      expect_difference(forward[index], ahead[index], behind[index]);
    }
  }

 private:
  static constexpr double kStep = 1e-6;

  ShardTensor drawn(const Shape& shape, DType dtype) {
    side_.place_at_random(random_, shape, /*allows_partial=*/false);
    return normal(side_.spec(mesh_), {.dtype = dtype});
  }

  Random random_;
  Arrangement side_;
  DeviceMesh mesh_;
};

void on_random_meshes(const std::function<void(DerivativeCheck&)>& fn) {
  on_ranks({1, 3, 4}, [&](World& world) {
    for (int seed = 0; seed < (world.size() == 1 ? 1 : 2); ++seed) {
      DerivativeCheck check(world, 10 * world.size() + seed);
      fn(check);
    }
  });
}

TEST_CASE("convolutions have second and forward derivatives", "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    for (const Edge& edge : {Constant(0.5), Periodic(), Reflect()}) {
      check("conv", {{2, 2, 5, 4}, {3, 2, 3, 2}, {3}}, [&](const List& x) {
        return conv(x[0], x[1], x[2], {.stride = {2, 1}, .padding = {1}, .edge = edge});
      });
    }
    check(
        "complex conv in groups", {{1, 4, 6}, {2, 2, 3}},
        [](const List& x) {
          return conv(x[0], x[1],
                      {.padding = {2}, .groups = 2, .edge = Constant(std::complex(0.5, 1.0))});
        },
        DType::kComplex128);
    check("conv_transpose", {{2, 2, 4}, {2, 3, 3}, {3}}, [](const List& x) {
      return conv_transpose(x[0], x[1], x[2], {.stride = {2}, .padding = {1}});
    });
  });
}

TEST_CASE("pooling and interpolation have second and forward derivatives", "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    check("max_pool", {{2, 2, 5, 6}},
          [](const List& x) { return max_pool(x[0], {3, 2}, {.stride = {2, 1}, .padding = {1}}); });
    check("avg_pool", {{2, 2, 5, 6}}, [](const List& x) { return avg_pool(x[0], {2, 3}); });
    check("interpolate", {{1, 2, 3, 4}}, [](const List& x) {
      return interpolate(x[0], {.size = {5, 3}, .mode = Interpolation::kBicubic});
    });
  });
}

TEST_CASE("norms have second and forward derivatives", "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    check("layer_norm", {{3, 2, 4}, {2, 4}, {2, 4}},
          [](const List& x) { return layer_norm(x[0], {2, 4}, {x[1], x[2], 0.1}); });
    check("group_norm", {{2, 4, 3}, {4}, {4}},
          [](const List& x) { return group_norm(x[0], 2, {x[1], x[2]}); });
    check("instance_norm", {{2, 2, 5}}, [](const List& x) { return instance_norm(x[0]); });
    for (const bool training : {true, false}) {
      check("batch_norm", {{3, 2, 3}, {2}, {2}}, [&](const List& x) {
        const ShardSpec spec(check.mesh(), {2},
                             std::vector(check.mesh().shape().size(), Replicate()));
        return batch_norm(x[0], {x[1], x[2], 1e-5, full(spec, 0.3), full(spec, 2.0), training});
      });
    }
  });
}

TEST_CASE("attention has second and forward derivatives", "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    check("attention", {{2, 5, 3}, {2, 4, 3}, {2, 4, 2}},
          [](const List& x) { return scaled_dot_product_attention(x[0], x[1], x[2]); });
    check("causal attention with shared heads and an added mask",
          {{4, 5, 2}, {2, 5, 2}, {2, 5, 2}, {5, 5}}, [](const List& x) {
            return scaled_dot_product_attention(x[0], x[1], x[2],
                                                {.mask = x[3], .is_causal = true});
          });
    check("attention to a cache of keys", {{2, 2}, {7, 2}, {7, 2}}, [](const List& x) {
      return scaled_dot_product_attention(x[0], x[1], x[2],
                                          {.is_causal = true, .causal_offset = 4});
    });
    check("attention with a NaN behind a mask", {{4, 2}, {4, 2}, {4, 2}}, [&](const List& x) {
      // No query sees the first key, and the first query sees none.
      const Tensor rows = from_vector(Values{0, 1, 2, 3}, {4, 1}).to(check.mesh().device());
      const ShardTensor is_hidden = (x[0] * 0 + rows) == 0;
      const ShardTensor is_seen = ~slice(is_hidden, 1, 0, 1);
      return scaled_dot_product_attention(x[0], where(is_hidden, NAN, x[1]),
                                          where(is_hidden, NAN, x[2]),
                                          {.mask = is_seen & transpose(is_seen)});
    });
    check("neighborhood_attention", {{1, 4, 5, 2, 2}, {1, 4, 5, 2, 2}, {1, 4, 5, 2, 1}},
          [](const List& x) {
            return neighborhood_attention(x[0], x[1], x[2], {3, 2}, {.dilation = {1, 2}});
          });
  });
}

TEST_CASE("point clouds and losses have second and forward derivatives", "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    check("knn", {{7, 2}, {5, 2}}, [](const List& x) { return knn(x[0], x[1], 3).distances; });
    check("radius_search", {{7, 2}, {5, 2}},
          [](const List& x) { return radius_search(x[0], x[1], 1.5).distances; });
    check("rebalance", {{7, 2}, {7}}, [](const List& x) {
      const List moved = rebalance(x);
      return sum(moved[0], 1) * moved[1];
    });
    check("mse_loss", {{5, 3}, {5, 3}}, [](const List& x) { return nn::mse_loss(x[0], x[1]); });
  });
}

TEST_CASE("grid transfers, periodic searches and signed distances match finite differences",
          "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    const GridGeometry geometry = {{0.2, -9, 0}, {0.7, 6, 0.5}, {true, false, true}};
    check("interpolate_at", {{3, 4, 2, 2}, {6, 3}},
          [&](const List& x) { return interpolate_at(x[0], x[1], geometry); });
    const ShardSpec grid(check.mesh(), {5, 4}, std::vector(check.mesh().shape().size(), Shard(0)));
    check("deposit", {{6, 2}, {6}},
          [&](const List& x) { return deposit(grid, x[0], x[1], {.periodic = {true}}); });
    check("periodic knn", {{7, 2}, {5, 2}},
          [](const List& x) { return knn(x[0], x[1], 3, {.box = {1.5, 0}}).distances; });
    const Tensor tetrahedron =
        from_vector({0, 1, 2, 0, 3, 1, 1, 3, 2, 2, 3, 0}, {4, 3}).to(check.mesh().device());
    check("signed_distance", {{4, 3}, {3, 4, 3}}, [&](const List& x) {
      const SignedDistance found = signed_distance(x[0], tetrahedron, x[1] / 2);
      return found.closest_points + unsqueeze(found.distances, -1);
    });
  });
}

TEST_CASE("halos, checkpoints and local_map have second and forward derivatives",
          "[ranks][devices]") {
  on_random_meshes([](DerivativeCheck& check) {
    check("accumulate_halo", {{6, 4}}, [](const List& x) {
      const ShardTensor field =
          with_halo(x[0] * x[0], {.width = {2, 1}, .boundary = {Periodic(), Constant(3)}});
      accumulate_halo(field);
      return clone(field);
    });
    check("checkpoint", {{5, 3}, {3}}, [](const List& x) {
      const auto inner = [](const List& y) { return tanh(y[0]) * y[1]; };
      return checkpoint([=](const List& y) { return sin(checkpoint(inner, y)) * y[0]; }, x);
    });
    check("grad inside a checkpoint", {{5}}, [](const List& x) {
      const auto slope = [](const List& y) {
        return grad(sum(sin(y[0]) * y[0]), {y[0]}, {.create_graph = true})[0];
      };
      return checkpoint(slope, x);
    });
    check("local_map whose ranks differ", {{6, 2}}, [&](const List& x) {
      const int rank = check.mesh().world().rank();
      const ShardTensor rows = x[0].redistribute(std::vector(x[0].placements().size(), Shard(0)));
      return local_map(
          [=](const List& parts) { return rank % 2 == 0 ? exp(parts[0]) : parts[0].detach() * 0; },
          {rows});
    });
  });
}

TEST_CASE("derivatives of any order are those of calculus", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = doubles_along(mesh, {0, 1, -2, 3}).set_requires_grad();
    const auto fourth_power = [](const ShardTensor& y) { return pow(y, 4); };
    ShardTensor derivative = fourth_power(x);
    for (const Values& expected : std::vector<Values>{{0, 4, -32, 108},
                                                      {0, 12, 48, 108},
                                                      {0, 24, -48, 72},
                                                      {24, 24, 24, 24},
                                                      {0, 0, 0, 0}}) {
      derivative = grad(sum(derivative), {x}, {.create_graph = true})[0];
      expect_near(derivative, expected);
    }
    EXPECT(!x.grad().defined());

    // The inner call must not mistake the outer one's tangent for its own: d/dx (x d/dy (x y)) =
    // 2x.
    const ShardTensor ones = full_like(x, 1);
    const auto nested = [&](const ShardTensor& outer) {
      return outer * jvp([&](const ShardTensor& y) { return outer * y; }, outer, ones).tangent;
    };
    expect_near(jvp(nested, x.detach(), ones).tangent, {0, 2, -4, 6});
    const auto slope = [&](const ShardTensor& y) { return jvp(fourth_power, y, ones).tangent; };
    expect_near(jvp(slope, x.detach(), ones).tangent, {0, 12, 48, 108});
    expect_near(grad(sum(slope(x)), {x})[0], {0, 12, 48, 108});

    // A product and a norm have second derivatives where a term is 0.
    const ShardTensor of_product = grad(prod(x), {x}, {.create_graph = true})[0];
    expect_near(grad(select(of_product, 0, 1), {x})[0], {-6, 0, 0, 0});
    const ShardTensor of_norm = grad(norm(x), {x}, {.create_graph = true})[0];
    expect_near(grad(select(of_norm, 0, 0), {x})[0], {1 / std::sqrt(14.0), 0, 0, 0});
  });
}

TEST_CASE("grad takes views, results and unused tensors, and backward can create a graph",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = doubles_along(mesh, {1, 2, 3, 4}).set_requires_grad();
    const ShardTensor unused = doubles_along(mesh, {5}).set_requires_grad();
    const ShardTensor head = slice(x, 0, 0, 3);
    const ShardTensor squares = slice(head, 0, 1, 3) * slice(head, 0, 1, 3);
    const List gradients = grad(sum(3 * squares), {head, squares, unused, x, x});
    expect_near(gradients[0], {0, 12, 18});
    expect_near(gradients[1], {3, 3});
    expect_near(gradients[2], {0});
    gradients[3] *= 2;
    expect_near(gradients[4], {0, 12, 18, 0});

    sum(x * x * x).backward({.create_graph = true});
    const ShardTensor first = x.grad();
    x.clear_grad();
    sum(first).backward();
    expect_near(x.grad(), {6, 12, 18, 24});

    EXPECT_ERROR(grad(sum(grad(sum(x * x), {x})[0]), {x}), "grad", "create_graph");
    EXPECT_ERROR(grad(sum(x), {x.detach()}), "grad", "input 0 needs no gradient");
    EXPECT_ERROR(grad(x * x, {x}), "grad", "not one real number");
    EXPECT_ERROR(jvp([](const List& y) { return y[0]; }, {x}, {unused}), "jvp", "shape");
    EXPECT_ERROR(jvp([](const List& y) { return y[0]; }, {x}, {}), "1 primals and 0 tangents");
  });
}

// Returns the derivative of this order of the sum of `y`, at each element of `x`.
ShardTensor nth_derivative(ShardTensor y, const ShardTensor& x, int order) {
  for (; order > 0; --order) y = grad(sum(y), {x}, {.create_graph = true})[0];
  return y;
}

TEST_CASE("smooth functions have their higher derivatives at 0", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = doubles_along(mesh, {0, 0, 0, 0}).set_requires_grad();
    expect_near(nth_derivative(pow(x, doubles_along(mesh, {0, 1, 2, 3})), x, 2), {0, 0, 2, 0});
    expect_near(nth_derivative(pow(x, 3), x, 3), {6, 6, 6, 6});
    expect_near(nth_derivative(pow(x, 3), x, 5), {0, 0, 0, 0});
    // The series of asinh is x - x^3 / 6 + 3 x^5 / 40.
    expect_near(nth_derivative(asinh(x), x, 3), {-1, -1, -1, -1});
    expect_near(nth_derivative(asinh(x), x, 5), {9, 9, 9, 9});

    // The slope of a^b by a is b a^(b - 1), and by b it is a^b log(a).
    const ShardTensor a = doubles_along(mesh, {2, 4, 0, 0}).set_requires_grad();
    const ShardTensor b = doubles_along(mesh, {0, 0, 2, 3}).set_requires_grad();
    expect_near(nth_derivative(nth_derivative(pow(a, b), a, 1), b, 1), {0.5, 0.25, 0, 0});
    expect_near(nth_derivative(nth_derivative(pow(a, b), b, 1), a, 1), {0.5, 0.25, 0, 0});
    expect_near(nth_derivative(pow(a, b), b, 2),
                {std::pow(std::log(2), 2), std::pow(std::log(4), 2), 0, 0});
    const ShardTensor odd = doubles_along(mesh, {0, NAN, HUGE_VAL, 1e-320}).set_requires_grad();
    expect_near(nth_derivative(pow(odd, x), odd, 1), {0, 0, 0, 0});

    // The series of (1 + t^4)^(1/4) is 1 + t^4 / 4.
    const ShardTensor t = doubles_along(mesh, {0}).set_requires_grad();
    const ShardTensor pair = doubles_along(mesh, {1, 0}) + doubles_along(mesh, {0, 1}) * t;
    expect_near(nth_derivative(norm(pair, {}, {.ord = 4}), t, 4), {6});
    // This is the mean of four terms 5 x^2.
    expect_near(nth_derivative(nn::mse_loss(x * std::complex(1.0, 2.0), 0), x, 2),
                {2.5, 2.5, 2.5, 2.5});
  });
}

TEST_CASE("grad refuses an input that is newer than the output", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor a = doubles_along(mesh, {1, 2, 3, 4}).set_requires_grad();
    const ShardTensor late = doubles_along(mesh, {1, 1, 1, 1});
    const ShardTensor b = a * 1;
    const ShardTensor head = slice(b, 0, 0, 2);
    const ShardTensor whole = a * 1;
    const ShardTensor y = sum(a * late) + sum(3 * head) + sum(whole);
    late.set_requires_grad();
    whole += 1;
    slice(b, 0, 2, 4) += 1;
    for (const ShardTensor& input : {slice(a, 0, 0, 2), late, whole, head})
      EXPECT_ERROR(grad(y, {a, input}), "grad", "input 1", "after the output");
    expect_near(grad(y, {a})[0], {5, 5, 2, 2});
    expect_near(grad(a, {late}, {.gradient = a.detach()})[0], {0, 0, 0, 0});
  });
}

TEST_CASE("jvp refuses an earlier view under no_grad whose base has got a tangent", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = doubles_along(mesh, {1, 2, 3, 4});
    const ShardTensor buffer = doubles_along(mesh, {5, 5, 5, 5});
    const no_grad guard;
    const ShardTensor view = slice(slice(buffer, 0, 0, 3), 0, 0, 2);
    const auto tangent_after_write = [&](const std::function<ShardTensor()>& read) {
      const auto fn = [&](const ShardTensor& y) {
        assign(buffer, y);
        return read();
      };
      return jvp(fn, x, x).tangent;
    };
    EXPECT_ERROR(tangent_after_write([&] { return view * 1; }), "multiply", "before jvp");
    EXPECT_ERROR(tangent_after_write([&] { return ShardTensor(view); }), "jvp", "before jvp");
    expect_near(tangent_after_write([&] { return slice(buffer, 0, 0, 2) * 3; }), {3, 6});
    expect_near(tangent_after_write([&] { return view.detach() * 3; }), {0, 0});
    const auto constant = [&] {
      const no_grad inner;
      return slice(buffer, 0, 0, 2);
    };
    expect_near(tangent_after_write([&] { return constant() * 3; }), {0, 0});
    const auto scaled = [&](const ShardTensor& y) { return slice(y, 0, 0, 2) * view; };
    expect_near(jvp(scaled, x, x).tangent, {1, 4});
  });
}

TEST_CASE("a tensor that local_map captures gets its derivative, or an error", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    const ShardTensor x = doubles_along(mesh, {1, 2}).set_requires_grad();
    const auto scaled = [](const ShardTensor& input, const ShardTensor& factor) {
      return local_map([&](const List& parts) { return parts[0] * parts[0] * factor; }, {input});
    };
    const ShardTensor weight = doubles_along(mesh, {3, 4}).set_requires_grad();
    const auto loss = [&](const ShardTensor& input) {
      return sum(scaled(input, 2 * weight)) + sum(weight);
    };
    expect_near(grad(loss(x), {x})[0], {12, 32});
    expect_near(nth_derivative(loss(x), x, 2), {12, 16});
    expect_near(jvp(loss, x.detach(), x.detach()).tangent, {76});
    loss(x).backward();
    expect_near(weight.grad(), {3, 9});

    EXPECT_ERROR(grad(loss(x), {weight}), "local_map", "captured");
    EXPECT_ERROR(grad(sum(nth_derivative(loss(x), x, 1)), {weight}), "local_map", "captured");
    EXPECT_ERROR(loss(x.detach()).backward(), "local_map", "captured");
    const auto by_factor = [&](const ShardTensor& factor) { return scaled(x.detach(), factor); };
    const no_grad guard;
    EXPECT_ERROR(jvp(by_factor, x.detach(), x.detach()), "local_map", "captured");
  });
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = doubles_along(mesh, {1, 2}).set_requires_grad();
    ShardTensor own;
    const auto make_own = [&](const List& parts) {
      own = full_like(parts[0], 3).set_requires_grad();
      return parts[0];
    };
    local_map(make_own, {x.detach()});
    const auto on_first_rank = [&](const List& parts) {
      return world.rank() == 0 ? parts[0] * own : parts[0];
    };
    sum(local_map(on_first_rank, {x})).backward();
    expect_near(x.grad(), {3, 1});
    if (world.rank() == 0) expect_near(own.grad(), {1});
    const auto on_all_ranks = [&](const List& parts) { return parts[0] * own; };
    EXPECT_ERROR(grad(sum(local_map(on_all_ranks, {x})), {own}), "local_map", "captured");
  });
}

TEST_CASE("second derivatives cross meshes and go through DataParallel", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh first = DeviceMesh::from_ranks(world, {2}, {1, 0}, on_backend());
    const DeviceMesh second = DeviceMesh::from_ranks(world, {2}, {1, 2}, on_backend());
    const ShardTensor x = doubles_along(first, {1, 2, 3}).set_requires_grad();
    const auto cubes = [&](const ShardTensor& y) {
      return pow(y.redistribute(ShardSpec(second, {3}, {Shard(0)})), 3);
    };
    expect_near(grad(sum(grad(sum(cubes(x)), {x}, {.create_graph = true})[0]), {x})[0],
                {6, 12, 18});
    expect_near(jvp(cubes, x, full_like(x, 1)).tangent, {3, 12, 27});

    // For y = w x, the sum of (d y^2 / dx)^2 is 4 w^4 sum(x^2), whose slope at w = 2 is 128 * 14.
    const DeviceMesh all(world, {3}, on_backend());
    for (const bool shards : {false, true}) {
      nn::Linear layer(all, 1, 3, {.bias = false, .dtype = DType::kFloat64});
      {
        const no_grad guard;
        assign(layer.parameters()[0].tensor, 2);
      }
      nn::DataParallel parallel(layer, all, {.shard_parameters = shards});
      const ShardTensor batch = unsqueeze(doubles_along(all, {1, 2, 3}), 1).set_requires_grad();
      const ShardTensor y = slice(parallel(batch), 1, 0, 1);
      const ShardTensor slopes = grad(sum(y * y), {batch}, {.create_graph = true})[0];
      const ShardTensor weight = layer.parameters()[0].tensor;
      expect_near(grad(sum(slopes * slopes), {weight}, {.retain_graph = true})[0],
                  {128 * 14, 0, 0});
      sum(slopes * slopes).backward();
      expect_near(weight.grad(), {128 * 14, 0, 0});
    }
  });
}

TEST_CASE("an Operator is differentiated again through its gradient, or throws", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = doubles_along(mesh, {1, 2, 3}).set_requires_grad();
    const auto cube_with = [](const std::function<ShardTensor(const ShardTensor&)>& square) {
      const auto compute = [](const std::vector<Tensor>& in, const Tensor& out) {
        for (int64_t i = 0; i < out.numel(); ++i)
          out.data<double>()[i] = std::pow(in[0].data<double>()[i], 3);
      };
      const Operator cube = {
          "cube", ShardingRule({"..."}, "..."), compute,
          [=](const List& in, const ShardTensor& g) { return List{3 * g * square(in[0])}; }};
      return [=](const ShardTensor& y) { return cube({y}); };
    };
    const auto curvature = [&](const auto& cube) {
      return grad(sum(grad(sum(cube(x)), {x}, {.create_graph = true})[0]), {x})[0];
    };
    const auto cube = cube_with([](const ShardTensor& y) { return y * y; });
    expect_near(curvature(cube), {6, 12, 18});
    expect_near(jvp(cube, x.detach(), full_like(x, 2)).tangent, {6, 24, 54});

    for (const auto& opaque :
         {cube_with([](const ShardTensor& y) { return y * y.detach(); }),
          cube_with([](const ShardTensor& y) { return y * from_local(y.local(), y.spec()); }),
          cube_with([](const ShardTensor& y) { return y * y.full_tensor(); })}) {
      expect_near(grad(sum(opaque(x)), {x})[0], {3, 12, 27});
      EXPECT_ERROR(curvature(opaque), "cube", "out of the graph");
      // A forward derivative needs only the way from one gradient to the other.
      expect_near(jvp(opaque, x.detach(), full_like(x, 2)).tangent, {6, 24, 54});
    }
    const Operator copy = {
        "copy", ShardingRule({"..."}, "..."),
        [](const std::vector<Tensor>& in, const Tensor& out) { out.copy_from(in[0]); },
        [](const List& /*in*/, const ShardTensor& g) {
          return List{from_local(g.local(), g.spec())};
        }};
    EXPECT_ERROR(jvp([&](const List& y) { return copy(y); }, {x.detach()}, {x.detach()}), "copy",
                 "out of the graph");
    const auto by_map = [](const ShardTensor& y) {
      ShardTensor out = empty_like(y);
      map<double>(out, y, [](double value) { return value; });
      return out;
    };
    EXPECT_ERROR(jvp(by_map, x.detach(), full_like(x, 1)), "map", "needs a gradient");
  });
}

TEST_CASE("jvp saves nothing, and neither it nor create_graph leaks", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {1}, on_backend()), {1 << 14}, {Shard(0)});
    const int64_t field = spec.shape().numel() * 8;
    const int64_t before = memory_stats().bytes_in_use;
    int64_t most = 0;
    const auto many_steps = [&](const ShardTensor& start) {
      ShardTensor u = start;
      for (int step = 0; step < 50; ++step) u = exp(-u);
      most = memory_stats().bytes_in_use - before;
      return u;
    };
    jvp(many_steps, full(spec, 1.0), full(spec, 1.0));
    EXPECT(most <= 8 * field);
    {
      const ShardTensor x = full(spec, 1.0).set_requires_grad();
      sum(jvp(many_steps, x, x).tangent).backward({.create_graph = true});
    }
    EXPECT_EQ(memory_stats().bytes_in_use, before);
  });
}

}  // namespace
}  // namespace shardtensor::test
