// These tests cover what the rows in operator_rows/array_api.inc cannot: exact bits, gradients at
// kinks and infinities, traffic, and errors.

#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>

#include "shardtensor/kernels/cpu/random_loops.h"
#include "shardtensor/kernels/portable/philox.h"
#include "tests/support/exact.h"

namespace shardtensor::test {
namespace {

// Returns the gradient of the sum of `function` at `x`.
Values slopes_at(const ShardTensor& x,
                 const std::function<ShardTensor(const ShardTensor&)>& function) {
  const ShardTensor variable = clone(x).set_requires_grad();
  return values_in(grad(sum(function(variable)), {variable})[0]);
}

// With 3 ranks, the last is not a member.
DeviceMesh mesh_of_first_two(const World& world) {
  return world.size() == 1 ? DeviceMesh(world, {1}, on_backend())
                           : DeviceMesh::from_ranks(world, {2}, {0, 1}, on_backend());
}

TEST_CASE("signbit, copysign and clip tell the two zeros apart", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : kFloatDTypes) {
      set_context(to_string(dtype));
      const ShardTensor x = along(mesh, {0.0, -0.0, -HUGE_VAL, 2, NAN, -NAN}, dtype);
      EXPECT_SAME(values_in(signbit(x)), {0, 1, 1, 0, 0, 1});
      EXPECT_SAME(values_in(copysign(0, x)), {0.0, -0.0, -0.0, 0.0, 0.0, -0.0});
      EXPECT_SAME(values_in(copysign(x, -0.0)), {-0.0, -0.0, -HUGE_VAL, -2, NAN, NAN});
      // These fill whole vectors that have no NaN.
      const ShardTensor many = tile(slice(x, 0, 0, 4), 12);
      const auto ends = [](const ShardTensor& y) { return values_in(slice(y, 0, 0, 4)); };
      EXPECT_SAME(ends(clip(many, 0.0, 1)), {0.0, 0.0, 0.0, 1});
      EXPECT_SAME(ends(clip(many, -0.0, 0.0)), {0.0, -0.0, -0.0, 0.0});
      EXPECT_SAME(ends(clip(many, -1, -0.0)), {-0.0, -0.0, -1, -0.0});
      EXPECT_SAME(ends(clip(many, 3, 1)), {1, 1, 1, 1});
      EXPECT_SAME(ends(clip(many, -1, NAN)), {NAN, NAN, NAN, NAN});
      EXPECT_SAME(values_in(clip(x, -1, 1)), {0.0, -0.0, -1, 1, NAN, NAN});
    }
  });
}

TEST_CASE("nextafter steps through every 16-bit float", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    for (const DType dtype : kHalfDTypes) {
      set_context(to_string(dtype));
      // The bits of the values from 0 to infinity count upwards.
      Values ladder;
      for (uint16_t bits = 0; ladder.empty() || std::isfinite(ladder.back()); ++bits)
        ladder.push_back(Scalar(dtype, &bits).to<double>(""));
      for (const double sign : {1, -1}) {
        const ShardTensor all = along(mesh, ladder, dtype) * sign;
        const ShardTensor inner = slice(all, 0, 0, -1);
        const ShardTensor outer = slice(all, 0, 1);
        EXPECT_SAME(values_in(nextafter(inner, sign * HUGE_VAL)), values_in(outer));
        EXPECT_SAME(values_in(nextafter(outer, 0)), values_in(inner));
      }
    }
  });
}

TEST_CASE("nextafter crosses zero, and stays at its goal", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    for (const DType dtype : kFloatDTypes) {
      set_context(to_string(dtype));
      const double least = ulp_at(DBL_TRUE_MIN, dtype);
      EXPECT_SAME(values_in(nextafter(along(mesh, {0.0, -0.0, 1, 1, 1, NAN}, dtype),
                                      along(mesh, {-1, 0.0, 2, 1, NAN, 1}, dtype))),
                  {-least, 0.0, 1 + ulp_at(1, dtype), 1, NAN, NAN});
    }
  });
}

TEST_CASE("gradients have their limits at ties, kinks and infinities", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    using X = const ShardTensor&;
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {-HUGE_VAL, -1000, 0, 1000, HUGE_VAL});
    EXPECT_EQ(slopes_at(x, [&](X v) { return logaddexp(v, x); }), Values(5, 0.5));
    EXPECT_EQ(slopes_at(x, [](X v) { return logaddexp(0, v); }), {0, 0, 0.5, 1, 1});
    EXPECT_EQ(slopes_at(x, [](X v) { return gelu_tanh(v); }), {0, 0, 0.5, 1, 1});
    EXPECT_EQ(slopes_at(x, [](X v) { return leaky_relu(v, 0.25); }), {0.25, 0.25, 0.25, 1, 1});
    EXPECT_EQ(slopes_at(x, [](X v) { return copysign(v, -0.0); }), {1, 1, 0, -1, -1});
    EXPECT_EQ(slopes_at(x, [](X v) { return nan_to_num(v); }), {0, 1, 1, 1, 0});
    EXPECT_EQ(slopes_at(along(mesh, {0, 4, HUGE_VAL}), [](X v) { return pow(v, -0.5); }),
              {-HUGE_VAL, -0.0625, 0});
    constexpr auto kEach = nn::LossReduction::kNone;
    const auto huber = [](X v) { return nn::huber_loss(v, 0, {.reduce = kEach, .delta = 1000}); };
    EXPECT_EQ(values_in(huber(x)), {HUGE_VAL, 5e5, 0, 5e5, HUGE_VAL});
    EXPECT_EQ(slopes_at(x, huber), {-1000, -1000, 0, 1000, 1000});
    const auto of_logits = [](X v) {
      return nn::binary_cross_entropy_with_logits(v, 1, {.reduce = kEach});
    };
    EXPECT_ULPS(of_logits(x), {HUGE_VAL, 1000, std::numbers::ln2, 0, 0}, 2);
    EXPECT_ULPS(of_logits(along(mesh, {40})), {std::exp(-40)}, 8);
    EXPECT_EQ(slopes_at(x, of_logits), {-1, -1, -0.5, 0, 0});
    const ShardTensor certain = along(mesh, {0, 0, 1, 1}, DType::kFloat64);
    const auto of_probabilities = [&](X v) {
      return nn::binary_cross_entropy(v, along(mesh, {0, 1, 0, 1}), {.reduce = kEach});
    };
    EXPECT_EQ(values_in(of_probabilities(certain)), {0, 100, 100, 0});
    EXPECT_EQ(slopes_at(certain, of_probabilities), {1, -1e12, 1e12, -1});
  });
}

TEST_CASE("Huber and binary losses ignore NaN behind a mask", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor mask = along(mesh, {3, 0, 0});
    const ShardTensor target = along(mesh, {1, 7, NAN});
    const ShardTensor x = along(mesh, {0.5, NAN, HUGE_VAL}).set_requires_grad();
    const ShardTensor loss = nn::huber_loss(x, target, {.mask = mask}) +
                             nn::binary_cross_entropy(x, target, {.mask = mask}) +
                             nn::binary_cross_entropy_with_logits(x - 0.5, target, {.mask = mask});
    EXPECT_ULPS(loss, {0.125 + 2 * std::numbers::ln2}, 4);
    loss.backward();
    EXPECT_ULPS(x.grad(), {-0.5 - 2 - 0.5, 0, 0}, 4);
  });
}

TEST_CASE("RMSNorm has only a weight, and copes with huge rows and rows of zeros",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::RMSNorm layer(mesh, {2}, {.eps = 0.25});
    EXPECT(layer.parameters().size() == 1 && layer.parameters()[0].name == "weight");
    const ShardTensor x =
        sharded({1e30, -7e30, 0, 0}, ShardSpec(mesh, {2, 2}, {Shard(1)})).set_requires_grad();
    const ShardTensor y = layer(x);
    EXPECT_EQ(y.spec(), x.spec());
    EXPECT_ULPS(y, {0.2, -1.4, 0, 0}, 4);
    sum(y).backward();
    EXPECT_ULPS(x.grad(), {2.24e-31, 3.2e-32, 2, 2}, 32);
    EXPECT_ULPS(layer.weight().grad(), {0.2, -1.4}, 4);
    EXPECT_ULPS(rms_norm(along(mesh, {1e-4, 1e-4}), {2}),
                Values(2, 1e-4 / std::sqrt(1e-8 + FLT_EPSILON)), 4);
  });
}

TEST_CASE("repeat and a grid on two axes send nothing, and tile stays sharded",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const ShardTensor x = arange(ShardSpec(mesh, {5}, {Shard(0), Replicate()}));
    const ShardTensor y = arange(ShardSpec(mesh, {3}, {Replicate(), Shard(0)}));
    EXPECT_EQ(tile(x, 4).spec(), ShardSpec(mesh, {20}, {Shard(0), Replicate()}));
    const no_communication guard;
    EXPECT_EQ(repeat(x, 2).spec(), ShardSpec(mesh, {10}, x.placements(), {{6, 4}}));
    EXPECT_EQ(repeat(x, x).spec(), ShardSpec(mesh, {10}, x.placements(), {{3, 7}}));
    EXPECT_EQ(tile(x, {3, 1}).spec(), ShardSpec(mesh, {3, 5}, {Shard(1), Replicate()}));
    for (const ShardTensor& grid : meshgrid({x, y}))
      EXPECT_EQ(grid.spec(), ShardSpec(mesh, {3, 5}, {Shard(1), Shard(0)}));
  });
}

TEST_CASE("allclose gives every rank the same answer, outside the mesh too", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh = mesh_of_first_two(world);
    const ShardTensor x = along(mesh, {1, 2, NAN});
    EXPECT(!allclose(x, x) && allclose(x, x * (1 + 1e-6), {.equal_nan = true}));
    EXPECT(!allclose(x, along(mesh, {1.001, 2, NAN}), {.equal_nan = true}));
    EXPECT(allclose(slice(x, 0, 0, 0), 7) && allclose(along(mesh, {0.1}, DType::kFloat16), 0.1));
  });
}

TEST_CASE("bad counts, shapes and probabilities are errors on every rank", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh = mesh_of_first_two(world);
    const ShardTensor x = along(mesh, {0, 0.5, 1.5});
    const auto counts = [&](const Values& values) { return along(mesh, values, DType::kInt64); };
    EXPECT_ERROR(repeat(x, counts({1, 1, -2})), "repeat", "-2", "0 or more");
    EXPECT_ERROR(repeat(x, counts({0x1p62, 0x1p62, 0x1p62})), "repeat", "overflows");
    EXPECT_ERROR(repeat(x, counts({1, 1, 0x1p61})), "repeat", "overflows");
    EXPECT_ERROR(repeat(x, counts({1, 1})), "repeat", "[3]");
    EXPECT_ERROR(repeat(x, x), "repeat", "integers");
    EXPECT_ERROR(repeat(x, 1.5), "repeat", "1.5");
    EXPECT_ERROR(tile(x, {2, -1}), "tile", "-1");
    EXPECT_ERROR(tile(x, INT64_MAX), "tile", "overflows");
    EXPECT_ERROR(tile(x, Shape::filled(16, 2)), "tile", "at most 16");
    EXPECT_ERROR(moveaxis(unsqueeze(x, 0), {0, 1}, 0), "moveaxis", "2 sources");
    EXPECT_ERROR(meshgrid({x, unsqueeze(x, 0)}), "meshgrid", "coordinate 1");
    EXPECT_ERROR(broadcast_arrays({x, counts({1, 1})}), "broadcast_arrays");
    EXPECT_ERROR(broadcast_arrays({counts({1}), x})[1] += 1, "broadcast_arrays", "clone");
    EXPECT_ERROR(cross(x, counts({1})), "cross", "extent 3");
    EXPECT_ERROR(x << 1, "bitwise_left_shift", "float32");
    EXPECT_ERROR(signbit(complex(x, x)), "signbit", "complex64");
    EXPECT_ERROR(square(2), "square", "no ShardTensor");
    EXPECT_ERROR(isclose(x, x, {.rtol = -1}), "isclose", "-1");
    EXPECT_ERROR(rms_norm(x, {2}), "rms_norm", "last dimensions");
    EXPECT_ERROR(rms_norm(x, {3}, {.weight = counts({1})}), "rms_norm", "weight");
    EXPECT_ERROR(nn::RMSNorm(mesh, {3}, {.eps = -1}), "RMSNorm", "-1");
    EXPECT_ERROR(nn::huber_loss(x, 0, {.delta = 0}), "huber_loss", "delta");
    EXPECT_ERROR(nn::binary_cross_entropy(x, 1), "binary_cross_entropy", "probabilities", "1.5");
    EXPECT_ERROR(nn::binary_cross_entropy(x / 2, -x), "binary_cross_entropy", "targets", "-1.5");
    EXPECT_ERROR(nn::binary_cross_entropy_with_logits(x, 1, {.pos_weight = -x}), "pos_weight",
                 "-1.5");
    EXPECT(allclose(repeat(x, counts({0, 2, 0})), 0.5));
  });
}

TEST_CASE("composed operators give the same bits when they are fused", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto function = [](const ShardTensor& x) {
      const ShardTensor noise = normal(x.spec(), {.dtype = x.dtype(), .generator = Generator(2)});
      const ShardTensor y = rms_norm(cross(gelu_tanh(x), leaky_relu(noise)), {3});
      return nn::binary_cross_entropy_with_logits(
          nan_to_num(pow(y, -0.5)) + logaddexp(nextafter(y, x), copysign(y, x)), signbit(x),
          {.mask = y > 0, .reduce = nn::LossReduction::kNone});
    };
    const ShardTensor x = normal(ShardSpec(mesh, {50, 3}, {Shard(0)}), {.dtype = DType::kFloat32});
    EXPECT_SAME(values_in(compile(function)(x)), values_in(function(x)));
  });
}

TEST_CASE("float32 normal values are those of float64, on any layout", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto drawn = [&](Placement placement, DType dtype) {
      return normal(ShardSpec(mesh, {3001, 37}, {placement}),
                    {.mean = 1, .stddev = 2, .dtype = dtype, .generator = Generator(~0ULL / 3)});
    };
    const ShardTensor values = drawn(Shard(1), DType::kFloat32);
    EXPECT_SAME(values_in(values), values_in(drawn(Replicate(), DType::kFloat32)));
    EXPECT(allclose(values, drawn(Shard(0), DType::kFloat64), {.rtol = 0, .atol = 4e-6}));
    EXPECT(allclose(drawn(Shard(0), DType::kBFloat16), values, {.rtol = 0x1p-8}));
  });
}

TEST_CASE("the vectorised random loops follow the plain Philox, past 2^32 elements too") {
  constexpr int kCount = 100;
  const internal::NormalDraw draw = {0xFEDCBA9876543210, 0xF123456789ABCDEF, 77, 0, 1};
  const std::vector<uint64_t> calls(kCount, draw.radius_call);
  const std::vector<uint64_t> seeds(kCount, draw.seed);
  for (const int64_t first : {int64_t{0}, (int64_t{1} << 32) - 45, int64_t{5} << 40}) {
    std::vector<int64_t> positions(kCount);
    std::iota(positions.begin(), positions.end(), first);
    std::vector<uint64_t> bits(kCount);
    const std::array<const void*, 3> operands = {positions.data(), calls.data(), seeds.data()};
    internal::cpu::dense_loop(internal::Function::kPhilox, DType::kUInt64)(kCount, bits.data(),
                                                                           operands.data());
    std::vector<float> values(kCount);
    const internal::NormalLoop loop = internal::normal_loop();
    if (loop != nullptr) loop(kCount, values.data(), positions.data(), draw);
    for (int i = 0; i < kCount; ++i) {
      const auto fraction = [&](uint64_t call) {
        return std::ldexp(internal::philox(positions[i], call, draw.seed) >> 11, -53);
      };
      const double expected = std::sqrt(-2 * std::log1p(-fraction(draw.radius_call))) *
                              std::cos(2 * std::numbers::pi * fraction(draw.angle_call));
      EXPECT_EQ(bits[i], internal::philox(positions[i], draw.radius_call, draw.seed));
      EXPECT(loop == nullptr || std::abs(values[i] - expected) < 2e-6);
    }
  }
}

}  // namespace
}  // namespace shardtensor::test

// A program that was written before the library had these names keeps its own functions.
namespace older_program {
namespace {

using namespace shardtensor;

int square(const ShardTensor& /*x*/) { return 1; }
int gelu_tanh(const ShardTensor& /*x*/) { return 2; }
int cross(const ShardTensor& /*a*/, const ShardTensor& /*b*/) { return 3; }

TEST_CASE("a program's own square and the functions of <cmath> are the better match") {
  using std::copysign;
  using std::isinf;
  const ShardTensor x;
  CHECK(square(x) + gelu_tanh(x) + cross(x, x) == 6);
  CHECK((isinf(HUGE_VAL) && copysign(2, -1.0F) == -2));
}

}  // namespace
}  // namespace older_program
