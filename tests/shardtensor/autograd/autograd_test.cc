// These tests cover what the table of operators does not show of gradients.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using Tensors = std::vector<ShardTensor>;

TEST_CASE("replicated operands get their gradient summed once", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = along(mesh, {1, 2, 3, 4}).set_requires_grad(true);
    const ShardTensor s = local_map([](const Tensors& parts) { return sum(parts[0]); }, {x},
                                    {.spec = ShardSpec(mesh, {}, {Partial()})});
    (s * s).backward();
    EXPECT_EQ(values_in(x.grad()), {20, 20, 20, 20});

    const ShardTensor rows = sharded({0, 1, 2, 3, 4, 5}, ShardSpec(mesh, {3, 2}, {Shard(0)}));
    const ShardTensor w = full(ShardSpec(mesh, {2}, {Replicate()}), 1.0F).set_requires_grad(true);
    sum(rows * w).backward();
    EXPECT(w.grad().spec() == w.spec() &&
           w.grad().local().to_vector<float>() == std::vector<float>{6, 9});
    sum(local_map([](const Tensors& parts) { return parts[0] * parts[1]; }, {rows, w})).backward();
    EXPECT_EQ(w.grad().local().to_vector<float>(), {12, 18});
    w.clear_grad();
    EXPECT(!w.grad().defined() && !rows.grad().defined());

    const ShardTensor z =
        full(ShardSpec(mesh, {}, {Replicate()}), std::complex(1.0, 2.0)).set_requires_grad(true);
    mean(pow(abs(z * along(mesh, {1, 3})), 2)).backward();
    EXPECT(std::abs(z.grad().item<std::complex<double>>() - std::complex(10.0, 20.0)) < 1e-12);
  });
}

TEST_CASE("gradients cross meshes, and come back in the leaf's spec and dtype",
          "[ranks][devices]") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh first = DeviceMesh::from_ranks(world, {2}, {1, 0}, on_backend());
    const DeviceMesh second = DeviceMesh::from_ranks(
        world, {-1}, world.size() == 3 ? std::vector{1, 2} : std::vector{2, 3}, on_backend());
    const ShardTensor x =
        sharded({1, 2, 3}, ShardSpec(first, {3}, {Shard(0)}, {{0, 3}})).set_requires_grad(true);
    const ShardTensor moved = (x * x).redistribute(ShardSpec(second, {3}, {Shard(0)}));
    sum(moved * along(second, {1, 10, 100}, DType::kFloat64)).backward();
    EXPECT(x.grad().spec() == x.spec() && x.grad().dtype() == DType::kFloat32);
    if (first.is_member()) EXPECT_EQ(values_in(x.grad()), {2, 40, 600});
  });
}

TEST_CASE("accumulating a halo has a gradient, and ties and kinks have PyTorch's",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto gradient_of = [&](const Values& values,
                                 const std::function<ShardTensor(const ShardTensor&)>& fn) {
      const ShardTensor x = along(mesh, values).set_requires_grad(true);
      sum(fn(x)).backward();
      return values_in(x.grad());
    };
    // Cells 1 and 2 are the other rank's ghosts, and cell 0 is its own.
    EXPECT_EQ(gradient_of({1, 2, 3, 4},
                          [&](auto& x) {
                            const ShardTensor field = with_halo(
                                x, {.width = {1}, .boundary = {{ReplicateEdge(), Constant(9)}}});
                            accumulate_halo(field);
                            EXPECT_ERROR(accumulate_halo(field), "accumulate_halo",
                                         "exchange_halo");
                            return field * along(mesh, {1, 10, 100, 1000});
                          }),
              {2, 20, 200, 1000});
    EXPECT_EQ(gradient_of({3, 1, 3}, [](auto& x) { return max(x); }), {0.5, 0, 0.5});
    EXPECT_EQ(gradient_of({0, 1, -1}, [](auto& x) { return maximum(x, 0); }), {0.5, 1, 0});
    EXPECT_EQ(gradient_of({0, 1, -1}, [](auto& x) { return relu(x) + abs(x); }), {0, 2, -1});
    EXPECT_EQ(gradient_of({0, 1, 2}, [](auto& x) { return clip(x, 0, 1); }), {1, 1, 0});
    EXPECT_EQ(
        gradient_of({0, 0}, [](auto& x) { return norm(x) + shardtensor::std(x) + pow(x, 0); }),
        {0, 0});
  });
}

TEST_CASE("what would give a wrong gradient is an error", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {1, 2}).set_requires_grad(true);
    const ShardTensor factor = along(mesh, {3, 4});
    const auto after = [&](const std::function<void()>& overwrite) {
      const ShardTensor loss = sum(x * factor);
      overwrite();
      EXPECT_ERROR(loss.backward(), "backward", "multiply", "overwritten");
    };
    after([&] { factor += 0; });
    after([&] { assign(squeeze(slice(factor, 0, 1, 2)), 4); });
    after([&] { factor.local().copy_from(factor.local()); });
    if (mesh.device().is_cpu())
      after([&] { map<float>(factor, factor, [](float value) { return value; }); });
    EXPECT(!x.grad().defined());

    const ShardTensor loss = sum(x * factor);
    loss.backward({.retain_graph = true});
    loss.backward();
    EXPECT_ERROR(loss.backward(), "retain_graph");
    EXPECT_EQ(values_in(x.grad()), {6, 8});

    EXPECT_ERROR(x += 1, "add", "leaf", "no_grad");
    EXPECT_ERROR(assign(slice(x, 0, 0, 1), 1), "assign", "leaf");
    EXPECT_ERROR((x * 2).backward(), "backward", "gradient");
    EXPECT_ERROR(sum(x.detach()).backward(), "backward", "needs a gradient");
    EXPECT_ERROR((x * 2).grad(), "leaves");
    EXPECT_ERROR(astype(x, DType::kInt8).set_requires_grad(true), "int8");
    EXPECT_ERROR(map<float>(factor, x, [](float value) { return value; }), "map",
                 "needs a gradient");
    EXPECT_ERROR(
        stencil<float>(factor, with_halo(x, {.width = {1}}), [](At<float> at) { return at(1); }),
        "stencil", "needs a gradient");
    const ShardTensor severed = [&] {
      const no_grad guard;
      return slice(factor, 0, 0);
    }();
    EXPECT_ERROR(severed += x, "add", "made under no_grad");
    const no_grad guard;
    x -= x.grad();
    EXPECT(!(x * x).requires_grad() && !slice(x, 0, 0, 1).requires_grad());
    EXPECT_EQ(values_in(x), {-5, -6});
  });
}

TEST_CASE("a view follows a later write to its base, and gradients are nobody's alias",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor x = along(mesh, {1, 2, 3, 4}).set_requires_grad(true);
    const ShardTensor y = along(mesh, {0, 0, 0, 0}).set_requires_grad(true);
    const ShardTensor buffer = zeros_like(x);
    const ShardTensor tail = slice(buffer, 0, 2, 4);
    buffer += x + y;
    tail *= tail;
    sum(buffer).backward();
    assign(y.grad(), 0);
    EXPECT_EQ(values_in(x.grad()), {1, 1, 6, 8});
  });
}

TEST_CASE("gradients survive large counts in halves, and seeds that are gradients",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x =
        astype(shardtensor::arange(ShardSpec(mesh, {1 << 17}, {Shard(0)})) % 2 * 2 - 1,
               DType::kFloat16)
            .set_requires_grad(true);
    for (const ShardTensor& loss : {mean(x), var(x) / 2, shardtensor::std(x)}) {
      x.clear_grad();
      (loss * 1024).backward();
      EXPECT_EQ(select(x.grad(), 0, 1).item<double>(), 1.0 / 128);
    }
    const ShardTensor a = along(mesh, {0}).set_requires_grad(true);
    const ShardTensor b = along(mesh, {0}).set_requires_grad(true);
    sum(b).backward();
    (a + b).backward(b.grad());
    EXPECT_EQ(values_in(concatenate({a.grad(), b.grad()})), {1, 2});
  });
}

TEST_CASE("a leaf takes over a gradient only if nothing else can reach it") {
  const ShardSpec spec(DeviceMesh(World::alone(), {1}), {1000}, {Shard(0)});
  const ShardTensor seed = full(spec, 1.0);
  const ShardTensor a = zeros(spec).set_requires_grad(true);
  const ShardTensor b = zeros(spec).set_requires_grad(true);
  const ShardTensor c = zeros(spec).set_requires_grad(true);
  ((a + b) * 2 + c).backward(seed);
  const no_grad guard;
  for (const ShardTensor& leaf : {a, b, c}) leaf.grad() += 10;
  CHECK(values_in(stack({mean(a.grad()), mean(b.grad()), mean(c.grad()), mean(seed)})) ==
        Values{12, 12, 11, 1});
}

TEST_CASE("the other ranks learn that one has overwritten its part", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = along(mesh, {1, 2});
    const ShardTensor loss =
        sum(x * full(ShardSpec(mesh, {}, {Replicate()}), 1.0F).set_requires_grad(true));
    if (world.rank() == 0) x.local().fill(0);
    EXPECT_ERROR(loss.backward(), "overwritten");
  });
}

TEST_CASE("local_map lets ranks differ, and names a part that does not fit", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor x = along(mesh, {1, 2, 3}).set_requires_grad(true);
    const auto differing = [&](const Tensors& parts) {
      return world.rank() == 1 ? zeros_like(parts[0]) : parts[0] * (world.rank() + 1);
    };
    sum(local_map(differing, {x})).backward();
    EXPECT_EQ(values_in(x.grad()), {1, 0, 3});
    EXPECT_ERROR(local_map([](const Tensors& parts) { return sum(parts[0]); }, {x}), "local_map",
                 "returned");
    EXPECT_ERROR(local_map(differing, {x}, {.spec = ShardSpec(mesh, {1}, {Replicate()})}),
                 "local_map", "shards an input");
  });
}

TEST_CASE("the other ranks learn why a local function threw", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto centred = [](const Tensors& parts) { return parts[0] - max(parts[0]); };
    EXPECT_ERROR(sum(local_map(centred, {along(mesh, {1})})), "local_map", "no elements");
  });
}

TEST_CASE("checkpoints nest, repeat their random numbers, and notice changes", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor bias = along(mesh, {1, 1, 1, 1, 1});
    const auto run = [&](bool checkpoints) {
      const auto call = [=](const TensorFunction& fn, const ShardTensor& input) {
        return checkpoints ? checkpoint(fn, {input}) : fn({input});
      };
      manual_seed(world, 2);
      const ShardTensor w = along(mesh, {1, -2, 3, 0.5, 2}).set_requires_grad(true);
      const ShardTensor shared = w * w;
      const auto inner = [=](const Tensors& x) {
        return softmax(dropout(x[0] * shared + bias, 0.3), 0);
      };
      const ShardTensor loss =
          sum(call([=](const Tensors& x) { return sin(call(inner, dropout(x[0], 0.3))); }, bias) *
              shared);
      return std::pair(w, loss);
    };
    std::vector<Values> outcomes;
    for (const bool checkpoints : {false, true}) {
      const auto [w, loss] = run(checkpoints);
      loss.backward();
      outcomes.push_back(values_in(concatenate({w.grad(), uniform(w.spec())})));
    }
    EXPECT_EQ(outcomes[1], outcomes[0]);

    const ShardTensor x = along(mesh, {1, 2, 3, 4, 5}).set_requires_grad(true);
    const ShardTensor loss =
        sum(checkpoint([=](const Tensors& in) { return sin(in[0] + bias); }, {x}));
    const auto through_map = [=](const Tensors& in) {
      const ShardTensor copy = empty_like(bias);
      if (mesh.device().is_cpu()) map<float>(copy, bias, [](float value) { return value; });
      return in[0] * copy;
    };
    const ShardTensor mapped = sum(checkpoint(through_map, {x}));
    bias += 1;
    EXPECT_ERROR(loss.backward(), "checkpoint", "overwritten");
    if (mesh.device().is_cpu()) EXPECT_ERROR(mapped.backward(), "checkpoint", "overwritten");
  });
}

// This is the manual's example.
const Operator kRowLength = {.name = "squared_row_length",
                             .rule = ShardingRule({"mk"}, "m").reduces('k'),
                             .compute =
                                 [](const std::vector<Tensor>& inputs, const Tensor& output) {
                                   const int64_t columns = inputs[0].shape()[1];
                                   const double* x = inputs[0].data<double>();
                                   for (int64_t row = 0; row < output.numel(); ++row) {
                                     output.data<double>()[row] = std::inner_product(
                                         x + row * columns, x + (row + 1) * columns,
                                         x + row * columns, 0.0);
                                   }
                                 },
                             .gradient =
                                 [](const Tensors& inputs, const ShardTensor& gradient) {
                                   return Tensors{2 * inputs[0] * unsqueeze(gradient, 1)};
                                 }};

TEST_CASE("a program's own operator works on every layout", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const Placement placement : {Shard(0), Shard(1), Replicate(), Partial()}) {
      const ShardTensor x =
          shardtensor::arange(ShardSpec(mesh, {2, 2}, {placement}), {.start = 1.0})
              .set_requires_grad(true);
      const ShardTensor y = kRowLength({x});
      EXPECT_EQ(values_in(y), {5, 25});
      sum(y * y).backward();
      EXPECT_EQ(values_in(x.grad()), {20, 40, 300, 400});

      Operator broken = kRowLength;
      broken.gradient = [](const Tensors& in, const ShardTensor& gradient) {
        return Tensors{unsqueeze(gradient *= sum(in[0], 1), 1) + 0 * in[0]};
      };
      x.clear_grad();
      sum(broken({x})).backward();
      EXPECT_EQ(values_in(x.grad()), {3, 3, 7, 7});
      EXPECT_ERROR(broken({y}), "squared_row_length", "\"mk\"");
      broken.gradient = nullptr;
      EXPECT_ERROR(broken({x}), "squared_row_length", "needs a gradient");
      broken.rule = ShardingRule({"mk"}, "mz");
      EXPECT_ERROR(broken({x.detach()}), "'z' no extent");
    }
  });
}

TEST_CASE("backward frees as it goes, and checkpoints keep only their inputs") {
  const DeviceMesh mesh(World::alone(), {1});
  constexpr int64_t kBytes = 80000;
  const ShardTensor x =
      full(ShardSpec(mesh, {kBytes / 8}, {Shard(0)}), 0.5).set_requires_grad(true);
  const int64_t start = memory_stats().bytes_in_use;
  const auto held = [&] { return (memory_stats().bytes_in_use - start) / kBytes; };
  const auto chain = [](const Tensors& inputs) {
    ShardTensor y = inputs[0];
    for (int link = 0; link < 50; ++link) y = sin(y);
    return y;
  };
  int64_t held_at_the_end = -1;
  const Operator probe = {"probe", ShardingRule({"n"}, "n"),
                          [](auto& in, auto& out) { out.copy_from(in[0]); },
                          [&](auto&, const ShardTensor& gradient) {
                            held_at_the_end = held();
                            return Tensors{gradient};
                          }};
  const ShardTensor loss = sum(chain({probe({x})}));
  CHECK(held() == 50);
  loss.backward();
  // The two are the gradient and the copy of it that a user-defined operator gets.
  CHECK(held_at_the_end == 2);
  x.clear_grad();

  const ShardTensor lean = sum(checkpoint(chain, {checkpoint(chain, {x})}));
  CHECK(held() == 1);
  reset_peak_memory();
  lean.backward();
  CHECK((memory_stats().peak_bytes_in_use - start) / kBytes < 56);
}

TEST_CASE("a graph of 100,000 nodes is walked and freed without recursion") {
  on_ranks({1}, [](World& world) {
    const ShardTensor x =
        full(ShardSpec(DeviceMesh(world, {1}), {1}, {Replicate()}), 1.0).set_requires_grad(true);
    ShardTensor y = x;
    for (int link = 0; link < 100000; ++link) y = transpose(y) + x;
    y.backward();
    EXPECT_EQ(x.grad().item<int>(), 100001);
    for (int link = 0; link < 100000; ++link)
      y = checkpoint([y](const Tensors& in) { return y * in[0]; }, {x});
  });
}

}  // namespace
}  // namespace shardtensor::test
