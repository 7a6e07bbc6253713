#include <cmath>

#include "tests/support/exact.h"
#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

constexpr DType kLow = DType::kBFloat16;

ShardTensor wavy_singles(const DeviceMesh& mesh, const Shape& shape, int seed,
                         Placement placement = Replicate()) {
  return sharded(wavy(shape, seed).to_vector<double>(), ShardSpec(mesh, shape, {placement}));
}

void on_autocast_meshes(const std::function<void(const DeviceMesh&)>& fn) {
  on_ranks({1, 3}, [&](World& world) { fn(DeviceMesh(world, {-1}, on_backend())); });
}

TEST_CASE("autocast gives products what explicit casts give", "[ranks][devices]") {
  on_autocast_meshes([](const DeviceMesh& mesh) {
    using Product = std::function<ShardTensor(const ShardTensor&, const ShardTensor&)>;
    const std::vector<Product> products = {
        [](const ShardTensor& a, const ShardTensor& b) { return matmul(a, b); },
        [](const ShardTensor& a, const ShardTensor& b) { return linear(a, select(b, 0, 0)); },
        [](const ShardTensor& a, const ShardTensor& b) { return einsum("bij,bjk->ik", {a, b}); },
        [](const ShardTensor& a, const ShardTensor& b) { return conv(a, b, {.padding = {1}}); },
        [](const ShardTensor& a, const ShardTensor& b) {
          return conv_transpose(a, transpose(b, 0, 1));
        },
        [](const ShardTensor& a, const ShardTensor& b) {
          return scaled_dot_product_attention(a, b, b);
        },
        [](const ShardTensor& a, const ShardTensor& b) {
          return neighborhood_attention(unsqueeze(a, 2), unsqueeze(b, 2), unsqueeze(b, 2), {3});
        }};
    const ShardTensor a = wavy_singles(mesh, {2, 4, 4}, 1, Shard(2));
    const ShardTensor b = wavy_singles(mesh, {2, 4, 4}, 2, Shard(1));
    for (const DType dtype : kHalfDTypes) {
      for (const Product& product : products) {
        const Values expected = values_in(product(astype(a, dtype), astype(b, dtype)));
        const autocast guard(dtype);
        EXPECT_EQ(product(a, b).dtype(), dtype);
        EXPECT_EQ(values_in(product(a, b)), expected);
        EXPECT_EQ(product(a, astype(b, DType::kFloat64)).dtype(), DType::kFloat64);
      }
    }
  });
}

TEST_CASE("autocast nests, and gives norms, softmax and losses float32", "[ranks][devices]") {
  on_autocast_meshes([](const DeviceMesh& mesh) {
    const ShardTensor x = wavy_singles(mesh, {4, 4}, 1, Shard(0));
    const ShardTensor low = astype(x, kLow);
    const auto singles = [&](const ShardTensor& y) {
      return std::vector{softmax(y, 1),
                         log_softmax(y, 0),
                         logsumexp(y, 1),
                         layer_norm(y, {4}),
                         batch_norm(y),
                         nn::mse_loss(y, 1),
                         nn::mae_loss(y, 1),
                         nn::cross_entropy(y, abs(x)),
                         rms_norm(y, {4}),
                         nn::huber_loss(y, 1),
                         nn::binary_cross_entropy(clip(y, 0, 1), 1),
                         nn::binary_cross_entropy_with_logits(y, 1)};
    };
    const std::vector<ShardTensor> expected = singles(astype(low, DType::kFloat32));
    {
      const autocast outer(kLow);
      const std::vector<ShardTensor> got = singles(low);
      for (size_t which = 0; which < got.size(); ++which) {
        EXPECT_EQ(got[which].dtype(), DType::kFloat32);
        EXPECT_ULPS(got[which], values_in(expected[which]), 2);
      }
      EXPECT_EQ((x + x).dtype(), DType::kFloat32);
      EXPECT_EQ(matmul(x, complex(x, x)).dtype(), DType::kComplex64);
      EXPECT_EQ(matmul(x > 0, x > 0).dtype(), DType::kBool);
      EXPECT_EQ(matmul(x, x).dtype(), kLow);
      for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
        const autocast inner(dtype);
        EXPECT_EQ(matmul(x, x).dtype(), dtype);
      }
      EXPECT_ERROR(autocast(DType::kFloat64), "autocast", "float64", "bfloat16");
      EXPECT_ERROR(matmul(x, ShardTensor()), "matmul");
      EXPECT_EQ(matmul(x, x).dtype(), kLow);
    }
    EXPECT_EQ(matmul(x, x).dtype(), DType::kFloat32);
    EXPECT_EQ(softmax(low, 1).dtype(), kLow);
  });
}

TEST_CASE("derivatives under autocast have their leaves' dtype and precision", "[ranks][devices]") {
  on_autocast_meshes([](const DeviceMesh& mesh) {
    const ShardTensor x = sharded({256, 1, 1.001}, ShardSpec(mesh, {3, 1}, {Shard(0)}));
    const ShardTensor w = sharded({1.001}, whole(mesh, {1, 1})).set_requires_grad();
    const autocast guard(kLow);
    {
      // The copy that is made here serves the later uses too.
      const no_grad no_graph;
      EXPECT(!linear(x, w).requires_grad());
    }
    for (const double passes : {1, 2}) {
      sum(linear(slice(x, 0, 0, 2), w)).backward();
      EXPECT_EQ(w.grad().dtype(), DType::kFloat32);
      EXPECT_EQ(values_in(w.grad()), {257 * passes});
    }
    const ShardTensor y = linear(slice(x, 0, 1, 3), w);
    const ShardTensor slope = grad(sum(y * y), {w}, {.create_graph = true})[0];
    EXPECT_EQ(values_in(slope), {4});
    EXPECT_EQ(values_in(grad(sum(slope), {w})[0]), {4});
    const auto [value, tangent] =
        jvp([&](const ShardTensor& weight) { return linear(x, weight); }, w, w * 2);
    EXPECT_EQ(tangent.dtype(), kLow);
    EXPECT_EQ(values_in(tangent), {512, 2, 2});

    // The products in the gradient of a float32 result stay float32.
    Operator times_x = {.name = "times_x", .rule = ShardingRule({"ij"}, "ij"), .compute = {}};
    times_x.compute = [](const std::vector<Tensor>& in, const Tensor& out) {
      out.copy_from(in[0]);
    };
    times_x.gradient = [&](const std::vector<ShardTensor>&, const ShardTensor& gradient) {
      return std::vector{matmul(gradient, w.detach())};
    };
    EXPECT_EQ(values_in(grad(sum(times_x({w})), {w})[0]), values_in(w));
  });
}

TEST_CASE("checkpoint and compile see the autocast of the first call", "[ranks][devices]") {
  on_autocast_meshes([](const DeviceMesh& mesh) {
    const ShardTensor x = wavy_singles(mesh, {5, 6}, 1, Shard(0)).set_requires_grad();
    const ShardTensor w = wavy_singles(mesh, {6, 6}, 2).set_requires_grad();
    const auto block = [&](const ShardTensor& in) { return linear(linear(in * 2, w) + in, w); };
    const auto compiled = compile(block);
    for (const DType dtype : {kLow, DType::kFloat32}) {
      const auto results = [&](const std::function<ShardTensor(const ShardTensor&)>& fn) {
        ShardTensor y;
        {
          const autocast guard(dtype);
          y = fn(x);
        }
        EXPECT_EQ(y.dtype(), dtype);
        const autocast around_backward(DType::kFloat16);
        const std::vector<ShardTensor> gradients = grad(sum(y), {x, w});
        return values_in(concatenate({y, gradients[0], gradients[1]}, 0));
      };
      const Values expected = results(block);
      EXPECT_EQ(results(compiled), expected);
      EXPECT_EQ(results([&](const ShardTensor& in) {
                  return checkpoint(
                      [&](const std::vector<ShardTensor>& all) { return block(all[0]); }, {in});
                }),
                expected);
    }
  });
}

TEST_CASE("autocast misses no write to a weight", "[ranks][devices]") {
  on_autocast_meshes([](const DeviceMesh& mesh) {
    const ShardTensor x = sharded({1, 1}, whole(mesh, {2}));
    const ShardTensor w =
        sharded({1, 2, 3, 4}, ShardSpec(mesh, {2, 2}, {Shard(0)})).set_requires_grad();
    nn::Sgd sgd({{"w", w}}, {.learning_rate = 1});
    const autocast guard(kLow);
    EXPECT_EQ(values_in(linear(x, w)), {3, 7});
    EXPECT_EQ(values_in(linear(x, transpose(w))), {4, 6});
    sum(linear(x, w)).backward();
    sgd.step();
    EXPECT_EQ(values_in(linear(x, w)), {1, 5});
    const no_grad no_graph;
    const auto doubled = compile([&](const ShardTensor& in) {
      w *= 2;
      return linear(in, w);
    });
    EXPECT_EQ(values_in(doubled(x)), {2, 10});
    // Only one rank has to convert its shard again.
    if (mesh.world().rank() == 0) w.local().slice(0, 0, 1).fill(4);
    EXPECT_EQ(values_in(linear(x, w)), {8, 10});
    if (!mesh.device().is_cpu()) return;
    float* first = mesh.world().rank() == 0 ? w.local().data<float>() : nullptr;
    for (const float value : {5.0F, 6.0F}) {
      if (first != nullptr) *first = value;
      EXPECT_EQ(values_in(linear(x, w)), {4.0 + value, 10});
    }
  });
}

TEST_CASE("autocast converts a weight once, and frees its copies", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = zeros(whole(mesh, {1, 1024}), DType::kFloat32).set_requires_grad();
    const ShardTensor w = zeros(whole(mesh, {1024, 1024}), DType::kFloat32);
    const int64_t before = memory_stats().bytes_in_use;
    const auto copies_held = [&] {
      return std::lround(static_cast<double>(memory_stats().bytes_in_use - before) / (2 << 20));
    };
    {
      const autocast guard(kLow);
      const ShardTensor y = linear(linear(linear(x, w), w), w);
      EXPECT_EQ(copies_held(), 1);
      // The copy of a tensor that has gone is dropped at the next conversion.
      linear(x, w + 1);
      linear(x, w);
      EXPECT_EQ(copies_held(), 1);
    }
    EXPECT_EQ(copies_held(), 0);
  });
}

}  // namespace
}  // namespace shardtensor::test
