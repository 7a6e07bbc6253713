// A result that fits its dtype does not overflow, underflow or cancel on the way.

#include <cfloat>
#include <cmath>

#include "tests/support/exact.h"

namespace shardtensor::test {
namespace {

ShardTensor doubles_along(const DeviceMesh& mesh, const Values& values) {
  return along(mesh, values, DType::kFloat64);
}

TEST_CASE("a norm that fits is found, at any size and order", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    EXPECT_ULPS(norm(doubles_along(mesh, {3e200, 0, 4e200})), {5e200}, 2);
    for (const double unit : {DBL_TRUE_MIN, 0x1p-700, 0x1p-520, 1.0, 0x1p511, 0x1p1020}) {
      set_context("2 to the " + std::to_string(std::ilogb(unit)));
      const ShardTensor x = doubles_along(mesh, {3 * unit, 0, -4 * unit}).set_requires_grad(true);
      EXPECT_ULPS(norm(x), {5 * unit}, 0);
      EXPECT_ULPS(norm(complex(x, -x)), {std::sqrt(50.0) * unit}, 2);
      norm(x).backward();
      EXPECT_ULPS(x.grad(), {0.6, 0, -0.8}, 2);
    }
    EXPECT_ULPS(norm(doubles_along(mesh, {3e200, 4e200, -5e200}), {}, {.ord = 3}), {6e200}, 4);
    EXPECT_ULPS(norm(doubles_along(mesh, {3e-200, 4e-200, -5e-200}), {}, {.ord = 3}), {6e-200}, 4);
    EXPECT_ULPS(norm(doubles_along(mesh, {15e-200, 20e-200}), {}, {.ord = -2}), {12e-200}, 4);
    EXPECT_ULPS(norm(along(mesh, {1e4, 1e4}), {}, {.ord = 100}), {1e4 * std::pow(2, 0.01)}, 1);
    EXPECT_ULPS(norm(along(mesh, {3e30, 4e30})), {5e30}, 1);
    for (const double ord : {2, 3}) {
      for (const double special : {0.0, HUGE_VAL, double{NAN}})
        EXPECT_SAME(values_in(norm(doubles_along(mesh, {0, special}), {}, {.ord = ord})),
                    {special});
    }
    EXPECT_SAME(values_in(norm(doubles_along(mesh, {DBL_MAX, DBL_MAX}))), {HUGE_VAL});
  });
}

TEST_CASE("means, variances and deviations that fit are found", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor huge = doubles_along(mesh, {1.5e308, 1.7e308, 1.3e308});
    EXPECT_ULPS(mean(huge), {1.5e308}, 2);
    EXPECT_ULPS(mean(huge, {}, {.reproducible = true}), {1.5e308}, 2);
    EXPECT_ULPS(imag(mean(complex(1, huge))), {1.5e308}, 2);
    EXPECT_ULPS(std(doubles_along(mesh, {DBL_MAX, -DBL_MAX})), {DBL_MAX}, 2);
    EXPECT_ULPS(var(doubles_along(mesh, {1e154, -1e154, 1e154, -1e154})), {1e308}, 2);
    EXPECT_ULPS(std(doubles_along(mesh, {1e200, 1e200})), {0}, 0);
    for (const double unit : {1e-200, 1e200}) {
      const ShardTensor x = doubles_along(mesh, {unit, 3 * unit}).set_requires_grad(true);
      EXPECT_ULPS(std(x), {unit}, 4);
      std(x).backward();
      EXPECT_ULPS(x.grad(), {-0.5, 0.5}, 4);
    }
    // The mean lies between two floats.
    const ShardTensor close = along(mesh, {1e8, 1e8 + 8}).set_requires_grad(true);
    var(close).backward();
    EXPECT_EQ(values_in(close.grad()), {-4, 4});
    const ShardTensor tiny = along(mesh, {0x1p-100, 0x1p-90}).set_requires_grad(true);
    prod(tiny).backward();
    EXPECT_EQ(values_in(tiny.grad()), {0x1p-90, 0x1p-100});
    EXPECT_ULPS(logsumexp(doubles_along(mesh, {1000, 1000})), {1000 + std::log(2)}, 2);
    EXPECT_EQ(values_in(linspace(huge.spec(), -DBL_MAX, DBL_MAX)), {-DBL_MAX, 0, DBL_MAX});
  });
}

TEST_CASE("ranks agree to rescale when only some of their rows need it", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    Random random(11);
    for (int round = 0; round < 8; ++round) {
      Arrangement side = Arrangement::random_mesh(random, world.size());
      side.place_at_random(random, {4, 2, 2}, /*allows_partial=*/false);
      const DeviceMesh mesh = side.mesh(world, backend());
      // Each row is its unit times 1, 1, 7 and 7.
      const Values units = {1, 0x1p1020, 0x1p-700, 2};
      Values values;
      for (const double unit : units) values.insert(values.end(), {unit, unit, 7 * unit, 7 * unit});
      const ShardTensor x = sharded(values, side.spec(mesh), DType::kFloat64);
      set_context(to_string(x));
      const std::array results = {norm(x, {1, 2}), mean(x, {1, 2}), std(x, {1, 2}),
                                  norm(x, {1, 2}, {.ord = 4})};
      const std::array normalised = {layer_norm(x, {2, 2}, {.eps = 1e-300}),
                                     group_norm(x, 1, {.eps = 1e-300})};
      if (!mesh.is_member()) continue;
      const std::array factors = {10.0, 4.0, 3.0, std::sqrt(std::sqrt(4804.0))};
      for (size_t which = 0; which < results.size(); ++which) {
        Values expected = units;
        for (double& value : expected) value *= factors[which];
        EXPECT_ULPS(results[which], expected, 2);
      }
      for (const ShardTensor& y : normalised)
        EXPECT_ULPS(slice(y, 0, 0, 2), {-1, -1, 1, 1, -1, -1, 1, 1}, 8);
    }
  });
}

TEST_CASE("one row among many is rescaled", "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {5000, 2}, {Shard(0)});
    for (const double unit : {0x1p-700, 0x1.2p1021}) {
      Values values(10000, 1);
      values[9998] = 3 * unit;
      values[9999] = 4 * unit;
      const ShardTensor x = sharded(values, spec, DType::kFloat64);
      EXPECT_ULPS(slice(norm(x, 1), 0, 4998, kEnd), {std::sqrt(2.0), 5 * unit}, 0);
      EXPECT_ULPS(slice(mean(x * 1.5, 1), 0, 4998, kEnd), {1.5, 5.25 * unit}, 0);
    }
  });
}

TEST_CASE("a mean loss that fits is found, although its sum does not fit", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor mask = along(mesh, {1, 1, 0, 2});
    for (const auto& [dtype, top] :
         {std::pair(DType::kFloat32, 0x1p127), {DType::kFloat64, 0x1p1023}}) {
      const ShardTensor large = along(mesh, {top, -top, top, top / 2}, dtype);
      EXPECT_ULPS(nn::mae_loss(large, 0), {0.875 * top}, 0);
      EXPECT_ULPS(nn::mae_loss(large, 0, {.mask = mask}), {0.75 * top}, 0);
      const double root = std::sqrt(top / 2) * 2;
      const ShardTensor outlier = along(mesh, {root, 0, 0, 0}, dtype).set_requires_grad(true);
      EXPECT_ULPS(nn::mse_loss(outlier, 0), {top / 2}, 0);
      nn::mse_loss(outlier, 0, {.mask = mask}).backward();
      EXPECT_ULPS(outlier.grad(), {root / 2, 0, 0, 0}, 0);
    }
    const ShardTensor logits = sharded({0, 3e38, 0, 3e38}, ShardSpec(mesh, {2, 2}, {Shard(0)}));
    EXPECT_ULPS(nn::cross_entropy(logits, along(mesh, {0, 0}, DType::kInt64)), {3e38}, 1);
  });
}

TEST_CASE("gradients are clipped although their norm is beyond their dtype", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const auto& [dtype, unit] :
         {std::pair(DType::kFloat32, 0x1.cp125), {DType::kFloat64, 0x1p700}}) {
      const ShardTensor w = along(mesh, {0, 0}, dtype).set_requires_grad(true);
      w.backward(along(mesh, {3 * unit, 4 * unit}, dtype));
      EXPECT(std::abs(nn::clip_grad_norm({{"w", w}}, 1e-3) / (5 * unit) - 1) < 1e-15);
      EXPECT_ULPS(w.grad(), {0.6e-3, 0.8e-3}, 4);
    }
  });
}

TEST_CASE("group_norm tries again on all ranks, also on one that has no sample", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {1, 4, 1}, {Shard(0)});
    EXPECT_ULPS(
        group_norm(sharded({1e300, -1e300, 3, 5}, spec, DType::kFloat64), 2, {.eps = 1e-300}),
        {1.0, -1.0, -1.0, 1.0}, 4);
  });
}

TEST_CASE("zeros beside tiny values do not hide that those underflow", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {2, 3}, {Shard(1)});
    EXPECT_ULPS(norm(sharded({0, 0, 0, 0, 3e-200, 4e-200}, spec, DType::kFloat64), 1),
                {0.0, 5e-200}, 2);
    EXPECT_ULPS(norm(sharded({0, 0, 0, 0, 3, 4}, spec, DType::kFloat64), 1), {0.0, 5.0}, 0);
  });
}

}  // namespace
}  // namespace shardtensor::test
