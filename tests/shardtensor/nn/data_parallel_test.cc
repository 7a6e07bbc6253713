#include <chrono>
#include <complex>

#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

nn::Sequential network(const DeviceMesh& mesh) {
  manual_seed(mesh.world(), 3);
  return nn::Sequential{
      nn::Conv(mesh, 2, 4, {3}, {.padding = {1}}, {.bias = false, .dtype = DType::kFloat64}),
      nn::BatchNorm(mesh, 4, {.dtype = DType::kFloat64}),
      nn::Lambda(gelu),
      nn::Dropout(0.25),
      nn::ConvTranspose(mesh, 4, 4, {2}, {}, kDouble),
      nn::GroupNorm(mesh, 2, 4, {.dtype = DType::kFloat64}),
      nn::LayerNorm(mesh, {8}, {.dtype = DType::kFloat64}),
      nn::Linear(mesh, 8, 3, kDouble),
      nn::InstanceNorm(mesh, 4, {.eps = 0.1, .dtype = DType::kFloat64})};
}

// Trains for three steps of two micro-batches each.
Values trained(nn::Module& model, int64_t batch,
               const std::function<ShardTensor(const Tensor&)>& apply) {
  nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.05, .eps = 1e-3});
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    for (const int64_t size : {batch, int64_t{2}})
      nn::mse_loss(apply(wavy({size, 2, 7}, step)), wavy({size, 4, 3}, 9))
          .backward({.bucket_bytes = 100 << (4 * step)});
    nn::clip_grad_norm(model.parameters(), 0.1);
    optimizer.step();
  }
  return snapshot(model);
}

Values trained_whole(const World& world, int64_t batch) {
  const DeviceMesh alone = mesh_of_rank(world, 0);
  nn::Sequential model = network(alone);
  return trained(model, batch, [&](const Tensor& x) { return model(replicated(x, alone)); });
}

TEST_CASE("training on any number of replicas gives the weights of one", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    std::vector<int> devices(world.size());
    for (int rank = 0; rank < world.size(); ++rank) devices[rank] = (rank + 1) % world.size();
    const Values expected = trained_whole(world, 5);
    for (const bool is_sharded : {false, true}) {
      nn::Sequential model = network(mesh_of_rank(world, devices[0]));
      nn::DataParallel parallel(model, devices, {.shard_parameters = is_sharded});
      EXPECT_NEAR(trained(model, 5, [&](const Tensor& x) { return parallel(x); }), expected);
      nn::verify_replicas(model.state_dict());

      nn::Sequential ragged = network(mesh_of_rank(world, devices[0]));
      nn::DataParallel ready(ragged, devices, {.shard_parameters = is_sharded});
      const auto in_batches = [&](const Tensor& x) {
        std::vector<nn::Sample> samples(x.shape()[0]);
        for (int i = 0; i < std::ssize(samples); ++i)
          samples[i] = {{.positional = {x.slice(0, i, i + 1)}}, {}, 1 + i * i};
        return ready(nn::collate_balanced(samples, world.size())).outputs.tensor();
      };
      EXPECT_NEAR(trained(ragged, 5, in_batches), expected);
    }
  });
}

TEST_CASE("a data axis composes with a domain axis", "[ranks][devices]") {
  on_ranks({4, 6}, [](World& world) {
    MeshOptions options = on_backend();
    options.names = {"domain", "data"};
    const DeviceMesh mesh(world, {2, -1}, options);
    const Values expected = trained_whole(world, 3);
    for (const bool is_sharded : {false, true}) {
      nn::Sequential model = network(mesh);
      nn::DataParallel parallel(model, {mesh, "data"},
                                {.domain = {Shard(2)}, .shard_parameters = is_sharded});
      EXPECT_EQ(parallel.input_spec({3, 2, 7}).placements(), {Shard(2), Shard(0)});
      EXPECT_NEAR(trained(model, 3, [&](const Tensor& x) { return parallel(x); }), expected);
    }
  });
}

TEST_CASE("piece i of every argument goes to the i-th device, and outputs come back in order",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const int replica = (world.rank() + 3) % 4;
    const Values piece = std::vector<Values>{{0, 1}, {2, 3}, {4}, {}}[replica];
    const Tensor x = arange({5}).astype(DType::kFloat64);
    Custom model;
    model.register_buffer("b", zeros(whole(mesh_of_rank(world, 1), {})));
    model.fn = [&](const nn::Arguments& in) {
      const nn::Value& nested = in["more"]["list"];
      for (const nn::Value& part : {in[0], in["named"], nested[0]})
        EXPECT_EQ(part.tensor().local().to_vector<double>(), piece);
      EXPECT_EQ(nested[1].text(), "text");
      EXPECT_EQ(in[1].tensor().local().numel(), 5);
      return nn::Map{{"sum", in[0].tensor() + nested[0].tensor()}, {"note", nested[1]}};
    };
    for (const std::optional<int> src : {std::optional<int>(), std::optional(2)}) {
      nn::DataParallel parallel(model, {1, 2, 3, 0}, {.output_device = 0, .src = src});
      const Tensor given = src.value_or(world.rank()) == world.rank() ? x : Tensor();
      const nn::Value out = parallel(
          {.positional = {given, nn::Value(given).unsplit()},
           .named = {{"named", given}, {"more", nn::Map{{"list", nn::List{given, "text"}}}}}});
      EXPECT_EQ(out["note"].text(), "text");
      EXPECT_EQ(out["sum"].tensor().mesh().ranks(), {0});
      EXPECT_EQ(everywhere(out["sum"].tensor()), {0, 2, 4, 6, 8});
    }
  });
}

TEST_CASE("a shared argument reaches every replica", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Custom model;
    model.fn = [](const nn::Arguments& in) { return in[0].tensor() * in["k"].number(); };
    nn::DataParallel parallel(model, mesh, {.output_device = 0});
    const ShardTensor cut =
        sharded({0, 1, 2, 3, 4, 5, 6, 7, 8}, ShardSpec(mesh, {9}, {Shard(0)}, {{3, 3, 3, 0}}));
    for (const nn::Value& x : {nn::Value(arange({9})), nn::Value(cut)})
      EXPECT_EQ(everywhere(parallel({{x}, {{"k", 2}}}).tensor()), {0, 2, 4, 6, 8, 10, 12, 14, 16});
  });
}

TEST_CASE("a norm that one rank calls alone names itself and the missing rank") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, {.timeout = std::chrono::seconds(1)});
    nn::BatchNorm norm(mesh, 2);
    const ShardTensor x = sharded({1, 2, 3, 4}, ShardSpec(mesh, {2, 2}, {Shard(0)}));
    if (world.rank() == 0) EXPECT_ERROR(norm(x), "batch_norm", "rank 1");
    world.agree([] {});
  });
}

TEST_CASE("a complex weight gets the gradient of the mean over all samples", "[ranks][devices]") {
  on_ranks({2, 3}, [](World& world) {
    Custom model;
    const DeviceMesh home = mesh_of_rank(world, 0);
    const ShardTensor w =
        model.register_parameter("w", full(whole(home, {}), std::complex(1.0, 2.0)));
    const ShardTensor unused = model.register_parameter("unused", full(whole(home, {}), 1.0));
    model.fn = [&](const nn::Arguments& in) { return pow(abs(w * in[0].tensor()), 2); };
    mean(nn::DataParallel(model, {0, 1})(from_vector({1.0, 3.0}, {2}))).backward();
    EXPECT_NEAR(everywhere(w.grad()), {10, 20});
    EXPECT(!unused.grad().defined());
  });
}

TEST_CASE("what a module writes to its own tensors lasts", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Custom model;
    const ShardTensor w = model.register_parameter("w", full(whole(mesh, {4}), 8.0));
    const ShardTensor scale = model.register_buffer("scale", full(whole(mesh, {}), 1.0));
    EXPECT_ERROR(model.register_parameter("tied", transpose(w)), "take the view in forward");
    ShardTensor written = w;
    model.fn = [&](const nn::Arguments& in) {
      written.detach() *= 0.5;
      return sum(in[0].tensor() * w * scale);
    };
    nn::DataParallel parallel(model, mesh, {.shard_parameters = true});
    const Tensor ones = from_vector(Values(4, 1), {1, 4});
    parallel(ones);
    EXPECT_EQ(values_in(w), Values(4, 4));
    const std::vector<nn::Batch> batches(world.size(), {{{ones}}});
    EXPECT_ERROR(parallel(batches), "wrote to the parameter \"w\"");
    written = scale;
    mean(parallel(batches).outputs.tensor()).backward();
    EXPECT_EQ(values_in(scale), {0.5});
    EXPECT_NEAR(values_in(w.grad()), Values(4, 0.5));
  });
}

TEST_CASE("batch norm takes a batch of one or none, and tells its layers apart", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Custom model;
    const std::array norms = {&model.register_module("a", nn::BatchNorm(mesh, 1)),
                              &model.register_module("b", nn::BatchNorm(mesh, 1))};
    model.fn = [&](const nn::Arguments& in) {
      return (*norms[in[1].number<int>()])(in[0].tensor());
    };
    nn::DataParallel parallel(model, mesh);
    for (const int64_t batch : {0, 1}) {
      sum(parallel({.positional = {arange({batch, 1, 2}), 0}}).tensor()).backward();
      EXPECT_EQ(values_in(norms[0]->weight().grad()), {0});
      EXPECT_EQ(values_in(norms[0]->bias().grad()), {2.0 * static_cast<double>(batch)});
    }
    const std::vector<nn::Batch> batches = {{{{arange({2, 1}), 0}}}, {{{arange({2, 1}), 1}}}};
    EXPECT_ERROR(parallel(batches), "BatchNorm", "different layers");
  });
}

TEST_CASE("full buckets of gradients set out while backward goes on", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Sequential model;
    for (int layer = 0; layer < 6; ++layer) model.append(nn::Linear(mesh, 8, 8, kDouble));
    nn::DataParallel parallel(model, mesh);
    // This returns the bytes sent before backward reaches the first layer, and in all.
    const auto sent_with = [&](int64_t bucket_bytes) {
      const int64_t before = world.traffic().bytes_sent;
      int64_t early = 0;
      const auto watch = [&](const std::vector<ShardTensor>& in) {
        early = world.traffic().bytes_sent - before;
        return in[0] * in[0];
      };
      const ShardTensor x = parallel.scatter(wavy({4, 8}, 1)).tensor().set_requires_grad();
      const ShardTensor y = parallel(checkpoint(watch, {x}));
      y.backward(y.detach(), {.bucket_bytes = bucket_bytes});
      return std::pair(early, world.traffic().bytes_sent - before);
    };
    EXPECT(sent_with(1 << 20) == std::pair<int64_t, int64_t>(0, 6 * 72 * 8));
    EXPECT(sent_with(1000).first >= 2000);
  });
}

TEST_CASE("sharded state takes a quarter of the memory on four ranks", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Sequential model{nn::Linear(mesh, 50, 37), nn::Linear(mesh, 37, 2)};
    nn::DataParallel parallel(model, mesh, {.shard_parameters = true});
    nn::Adam adam(model.parameters());
    sum(parallel(arange({5, 50}))).backward();
    adam.step();
    int64_t held = 0;
    for (const auto& [name, tensor] : adam.state_dict()) held += tensor.local().storage_bytes();
    EXPECT(static_cast<double>(held) < 0.3 * 2 * sizeof(float) * (51 * 37 + 38 * 2));
  });
}

TEST_CASE("a checkpoint inside a replica runs again with that replica's weights", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const Tensor x = wavy({4, 2, 7}, 1);
    nn::Sequential reference = network(mesh);
    nn::mse_loss(reference(replicated(x, mesh)), 1).backward();
    for (const bool is_ready : {false, true}) {
      Custom model;
      nn::Module& inner = model.register_module("inner", network(mesh));
      model.fn = [&](const nn::Arguments& in) {
        return checkpoint([&](const std::vector<ShardTensor>& given) { return inner(given[0]); },
                          {in[0].tensor()});
      };
      nn::DataParallel parallel(model, mesh, {.shard_parameters = true});
      const std::vector<nn::Batch> batches = {{{.positional = {x.slice(0, 0, 3)}}},
                                              {{.positional = {x.slice(0, 3, 4)}}}};
      nn::mse_loss(is_ready ? parallel(batches).outputs.tensor() : parallel(x), 1).backward();
      EXPECT_NEAR(snapshot(model), snapshot(reference));
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
