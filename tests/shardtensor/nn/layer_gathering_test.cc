#include <stdexcept>

#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

using Layers = std::vector<nn::Linear*>;
using LayerProgram = std::function<ShardTensor(const Layers&, const ShardTensor& gain,
                                               const ShardTensor& x, int step)>;

// Trains four layers and a gain of their parent's for three steps. Unless `layer_bytes` is given,
// the model is on one rank.
Values trained_by(const World& world, const LayerProgram& program,
                  std::optional<int64_t> layer_bytes) {
  const DeviceMesh mesh =
      layer_bytes ? DeviceMesh(world, {-1}, on_backend()) : mesh_of_rank(world, 0);
  manual_seed(world, 1);
  Custom net;
  Layers layers;
  for (const char* name : {"a", "b", "c", "d"})
    layers.push_back(&net.register_module(name, nn::Linear(mesh, 4, 4, kDouble)));
  const ShardTensor gain = net.register_parameter("gain", normal(whole(mesh, {4})));
  int step = 0;
  net.fn = [&](const nn::Arguments& in) { return program(layers, gain, in[0].tensor(), step); };
  nn::DataParallel model(
      net, mesh,
      {.shard_parameters = layer_bytes.has_value(), .layer_bytes = layer_bytes.value_or(0)});
  nn::Sgd optimizer(model.parameters(), {.learning_rate = 0.1});
  for (; step < 3; ++step) {
    optimizer.zero_grad();
    const ShardTensor loss = nn::mse_loss(model(wavy({step == 1 ? 1 : 7, 4}, step)), 1);
    loss.backward({.retain_graph = step == 2});
    if (step == 2) loss.backward();
    optimizer.step();
  }
  return snapshot(model);
}

TEST_CASE("sharded parameters give one rank's result however the layers are used",
          "[ranks][devices]") {
  using In = const ShardTensor&;
  using List = const std::vector<ShardTensor>&;
  const std::map<std::string, LayerProgram> programs = {
      {"twice, skipped and in a changing order",
       [](const Layers& f, In gain, In x, int step) {
         return (*f[step])(tanh((*f[3])((*f[3])((*f[2 - step])(x * gain))))) * gain;
       }},
      {"read by the parent",
       [](const Layers& f, In /*gain*/, In x, int /*step*/) {
         return matmul((*f[0])(x), f[0]->weight()) + (*f[1])(f[1]->bias()) + f[2]->bias();
       }},
      {"in checkpoints",
       [](const Layers& f, In gain, In x, int /*step*/) {
         const auto inner = [f](List in) { return (*f[2])(in[0] * in[1]); };
         const auto outer = [=](List in) {
           return tanh((*f[1])(checkpoint(inner, {(*f[0])(in[0]) * gain, gain})));
         };
         return checkpoint(outer, {(*f[3])(checkpoint(outer, {x}))});
       }},
      {"differentiated inside, and under no_grad",
       [](const Layers& f, In gain, In x, int /*step*/) {
         const ShardTensor start = [&] {
           const no_grad guard;
           return (*f[0])(x);
         }();
         const ShardTensor y = (*f[2])(tanh((*f[1])(start.set_requires_grad())))*gain;
         return (*f[3])(grad(sum(y * y), {start}, {.create_graph = true})[0]);
       }},
      {"written to while they are being fetched",
       [](const Layers& f, In gain, In x, int /*step*/) {
         const ShardTensor y = (*f[0])(x);
         f[1]->weight().detach() *= 0.5;
         gain.detach() += 0.25;
         return (*f[1])(y)*gain;
       }},
      {"compiled, and inside a solver", [](const Layers& f, In gain, In x, int /*step*/) {
         const ShardTensor b = compile([&](In y) { return tanh((*f[0])(y * gain) * gain); })(x);
         const auto apply = [f](In v) { return 4 * v + (*f[1])(v)-f[1]->bias(); };
         return gmres(apply, b, {.rtol = 1e-14}).x;
       }}};
  on_ranks({3}, [&](World& world) {
    for (const auto& [name, program] : programs) {
      set_context(name);
      const Values expected = trained_by(world, program, std::nullopt);
      for (const int64_t layer_bytes : {0, 1000})
        EXPECT_NEAR(trained_by(world, program, layer_bytes), expected);
    }
  });
}

TEST_CASE("a layer is gathered only during its call, and the next one is on its way", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Sequential net;
    std::vector<ShardTensor> weights;
    std::vector<int64_t> sent;
    bool fails = true;
    for (int index = 0; index < 3; ++index) {
      Custom& layer = net.append(Custom());
      weights.push_back(layer.register_parameter("w", full(whole(mesh, {2, 2}), 1.0)));
      layer.fn = [&, index](const nn::Arguments& in) {
        for (int other = 0; other < 3; ++other)
          EXPECT_EQ(weights[other].placements()[0].is_replicate(), other == index);
        if (fails && index == 1) throw Error(ErrorCode::kInvalidArgument, "from the layer");
        // This sum of 8 bytes completes the transfers that started before it.
        sum(in[0].tensor());
        sent.push_back(world.traffic().bytes_sent);
        return matmul(in[0].tensor(), weights[index]);
      };
    }
    nn::DataParallel model(net, mesh, {.shard_parameters = true, .layer_bytes = 32});
    const ShardTensor x = full(model.input_spec({8, 2}), 1.0);
    EXPECT_ERROR(model(x), "from the layer");
    fails = false;
    sent = {world.traffic().bytes_sent};
    const ShardTensor y = model(x);
    EXPECT_EQ(sent, {sent[0], sent[0] + 40, sent[0] + 64, sent[0] + 72});
    // Two weights are gathered again, and three gradients are scattered.
    EXPECT_EQ(received_in(world, [&] { y.backward(full_like(y, 1.0), {.retain_graph = true}); }),
              5 * 16);
    for (const ShardTensor& weight : weights) EXPECT_EQ(values_in(weight.grad()), Values(4, 32));
    nn::Sgd(model.parameters(), {.learning_rate = 1}).step();
    EXPECT_ERROR(sum(y).backward(), "overwritten");
    EXPECT_EQ(values_in(weights[0]), Values(4, -31));
    EXPECT_ERROR(nn::DataParallel(net, mesh, {.layer_bytes = -1}), "layer_bytes is -1");
  });
}

// Returns the most memory that this process needs to build 16 layers, and then to train them.
Values peaks_of_training(const DeviceMesh& mesh, int64_t batch) {
  constexpr int64_t kWidth = 192;
  const World& world = mesh.world();
  const auto in_step = [&](const std::function<int64_t()>& fn) {
    world.agree([] {});
    return world.agree(fn);
  };
  const int64_t before = in_step([] {
    reset_peak_memory();
    return memory_stats().bytes_in_use;
  });
  const auto peak = [&] {
    return static_cast<double>(in_step([] { return memory_stats().peak_bytes_in_use; }) - before);
  };
  nn::Sequential net;
  const nn::sharded_construction guard;
  for (int layer = 0; layer < 16; ++layer) {
    net.append(nn::Linear(mesh, kWidth, kWidth));
  }
  nn::DataParallel model(net, mesh, {.shard_parameters = true});
  nn::Sgd optimizer(model.parameters());
  const double to_build = peak();
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    nn::mse_loss(model(full(model.input_spec({batch, kWidth}), 1.0F)), 0).backward();
    optimizer.step();
  }
  return {to_build, peak()};
}

TEST_CASE("16 layers on four ranks need 0.45 of one rank's memory, besides staging", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    if (!mesh.device().is_cpu()) return;
    constexpr double kModelBytes = 16 * 192 * 193 * 4;
    for (const int64_t batch : {4, 128}) {
      const int64_t bytes_within_host = world.traffic().bytes_sent_within_host;
      const Values peaks = peaks_of_training(mesh, batch);
      // Ranks that are threads share their counters.
      const double sharers = are_ranks_processes() ? 1 : 4;
      // Between hosts, a gather and a scatter that overlap each stage a shard and a first message
      // of 64 KiB, with their headers, for each of the three peers.
      const bool is_between_hosts =
          are_ranks_processes() && world.traffic().bytes_sent_within_host == bytes_within_host;
      const double staging = is_between_hosts ? 2 * 3 * (kModelBytes / 16 / 4 + 65 * 1024) : 0;
      // One rank would need at least the parameters, and then their gradients too.
      EXPECT(peaks[0] / sharers <= 0.45 * kModelBytes);
      EXPECT(peaks[1] / sharers - staging <= 0.45 * 2 * kModelBytes);
    }
  });
}

TEST_CASE("the 16-bit copies of gathered layers are made again for backward", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    constexpr int64_t kWidth = 192;
    const auto gradient_with = [&](bool shards, bool convolves) {
      const DeviceMesh mesh(world, {-1}, on_backend());
      manual_seed(world, 3);
      nn::Sequential net;
      for (int layer = 0; layer < 16; ++layer) {
        if (convolves) net.append(nn::Conv(mesh, kWidth, kWidth, {1}));
        if (!convolves) net.append(nn::Linear(mesh, kWidth, kWidth));
      }
      const Shape shape = convolves ? Shape{2, kWidth, 1} : Shape{2, kWidth};
      nn::DataParallel model(net, mesh, {.shard_parameters = shards});
      const auto bytes_in_use = [&] {
        world.agree([] {});
        return world.agree([] { return memory_stats().bytes_in_use; });
      };
      const int64_t before = bytes_in_use();
      const ShardTensor loss = [&] {
        const autocast guard(DType::kBFloat16);
        return nn::mse_loss(model(full(model.input_spec(shape), 1.0F)), 1);
      }();
      // One rank's copies of all the layers would take four times as much as this.
      if (shards) EXPECT(bytes_in_use() - before < 4 * kWidth * kWidth * 2);
      loss.backward({.sync_gradients = false});
      return values_in(model.parameters()[0].tensor.grad());
    };
    for (const bool convolves : {false, true})
      EXPECT_EQ(gradient_with(true, convolves), gradient_with(false, convolves));
  });
}

TEST_CASE("a micro-batch with fewer rows than columns sends nothing either", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Sequential net{nn::Linear(mesh, 64, 64, kDouble), nn::Linear(mesh, 64, 1, kDouble)};
    nn::DataParallel model(net, mesh);
    const ShardTensor loss = sum(model(wavy({6, 64}, 1)));
    loss.backward({.retain_graph = true});
    const Values expected = values_in(2 * model.parameters()[0].tensor.grad());
    EXPECT_EQ(received_in(world, [&] { loss.backward({.sync_gradients = false}); }), 0);
    EXPECT_NEAR(values_in(model.parameters()[0].tensor.grad()), expected);
    EXPECT_EQ(values_in(model.parameters()[3].tensor.grad()), {12});
  });
}

TEST_CASE("micro-batches add up without sending, and a gradient is summed when it is needed",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    // Bit i of `synchronized` says whether micro-batch i is. The second layer misses the last.
    const auto trained_on = [&](const DeviceMesh& mesh, bool shards, int synchronized) {
      manual_seed(world, 2);
      Custom net;
      nn::Linear& first = net.register_module("first", nn::Linear(mesh, 3, 3, kDouble));
      nn::Linear& second = net.register_module("second", nn::Linear(mesh, 3, 3, kDouble));
      net.fn = [&](const nn::Arguments& in) {
        return in[1].number() < 2 ? second(first(in[0].tensor())) : first(in[0].tensor());
      };
      nn::DataParallel model(net, mesh, {.shard_parameters = shards});
      nn::Sgd optimizer(model.parameters(), {.learning_rate = 0.1});
      sum(model({{wavy({9, 3}, 7), 0}}).tensor()).backward({.sync_gradients = false});
      optimizer.zero_grad();
      for (int batch = 0; batch < 3; ++batch) {
        const ShardTensor loss = nn::mse_loss(model({{wavy({9, 3}, batch), batch}}).tensor(), 1);
        const bool syncs = (synchronized >> batch & 1) != 0;
        const int64_t bytes = received_in(world, [&] { loss.backward({.sync_gradients = syncs}); });
        if (!syncs && !shards) EXPECT_EQ(bytes, 0);
      }
      if (synchronized >= 4) EXPECT_EQ(received_in(world, [&] { first.weight().grad(); }), 0);
      nn::clip_grad_norm(model.parameters(), 0.5);
      optimizer.step();
      return snapshot(model);
    };
    const Values expected = trained_on(mesh_of_rank(world, 0), false, 7);
    const DeviceMesh mesh = DeviceMesh::from_ranks(world, {2}, {2, 0}, on_backend());
    for (const bool shards : {false, true}) {
      for (const int synchronized : {0, 1, 4})
        EXPECT_NEAR(trained_on(mesh, shards, synchronized), expected);
    }
  });
}

TEST_CASE("unsummed gradients of halves are rounded once, and outlast a failed pass", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor w = full(whole(mesh, {2}), 1, DType::kBFloat16).set_requires_grad();
    const auto loss_of = [&](double value) {
      return sum(w * full(ShardSpec(mesh, {2, 2}, {Shard(0)}), value, DType::kBFloat16));
    };
    for (const double value : {256, 1, 1, 1, 1}) loss_of(value).backward({.sync_gradients = false});
    const ShardTensor spent = exp(full(whole(mesh, {}), 1.0).set_requires_grad());
    spent.backward();
    EXPECT_ERROR((spent + loss_of(1)).backward(), "retain_graph");
    EXPECT_EQ(values_in(w.grad()), {520, 520});
  });
}

}  // namespace
}  // namespace shardtensor::test
