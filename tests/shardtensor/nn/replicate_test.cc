#include <complex>

#include "shardtensor/mesh/mesh_state.h"
#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

using Ranks = std::vector<int>;
using Grid = std::vector<Ranks>;

nn::Sequential two_layers(const DeviceMesh& first, const DeviceMesh& second) {
  manual_seed(first.world(), 1);
  return nn::Sequential{nn::Linear(first, 3, 4, kDouble), nn::Lambda(tanh),
                        nn::Linear(second, 4, 2, kDouble)};
}

TEST_CASE("replicate copies parameters and buffers of every dtype, and sums their gradients",
          "[ranks][devices]") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh home = mesh_of_rank(world, 2);
    const int64_t large = (int64_t{1} << 60) + 1;
    Custom model;
    const ShardTensor weight = model.register_parameter("w", full(whole(home, {}), 3.0));
    model.register_buffer("phase", full(whole(home, {2}), std::complex(1.0, -2.0)));
    model.register_buffer("count", full(whole(home, {}), large));
    model.fn = [&](const nn::Arguments& in) { return weight * in[0].tensor(); };

    const nn::Replicas replicas = nn::replicate(model, {2, 0, 1}, {.verify = true});
    const DeviceMesh& mesh = replicas.meshes()[0];
    EXPECT_EQ(mesh.ranks(), {2, 0, 1});
    EXPECT_EQ(everywhere(replicas.buffers()[0].tensor), {1, 1, -2, -2});
    if (mesh.is_member()) EXPECT_EQ(replicas.buffers()[1].tensor.item<int64_t>(), large);
    sum(replicas(along(mesh, {1, 10, 100}, DType::kFloat64))).backward();
    EXPECT(weight.mesh() == home);
    EXPECT_EQ(everywhere(weight.grad()), {111});
    EXPECT(!nn::replicate(model, {2, 0}, {.detach = true}).parameters()[0].tensor.requires_grad());

    if (world.rank() == 1) replicas.buffers()[1].tensor.local().fill(large - 1);
    EXPECT_ERROR(nn::verify_replicas({{"count", replicas.buffers()[1].tensor}}), "ranks 0 and 1",
                 "\"count\"");
  });
}

TEST_CASE("a model that spans devices is replicated column by column", "[ranks][devices]") {
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh all(world, {-1}, on_backend());
    const Tensor x = wavy({5, 3}, 1);
    nn::Sequential reference = two_layers(all, all);
    nn::mse_loss(reference(replicated(x, all)), 1).backward();

    std::vector<Grid> grids = {{{0, 1}, {2, 3}}, {{1, 0}, {3, 2}}};
    if (world.size() == 6) grids = {{{1, 4, 0}, {3, 5, 2}}};
    for (const Grid& grid : grids) {
      nn::Sequential model = two_layers(mesh_of_rank(world, 0), mesh_of_rank(world, 1));
      const nn::Replicas replicas = nn::replicate(model, grid, {.verify = true});
      EXPECT_EQ(replicas.parameters()[0].tensor.mesh().ranks(), {0, 2});
      EXPECT_EQ(replicas.parameters()[2].tensor.mesh().ranks(), {1, 3});
      nn::mse_loss(replicas(replicated(x, replicas.meshes()[0]).redistribute({Shard(0)})), 1)
          .backward();
      EXPECT_NEAR(snapshot(model), snapshot(reference));

      nn::DataParallel parallel(model, grid, {.output_device = 3});
      const ShardTensor y = parallel(x);
      EXPECT_EQ(y.mesh().ranks(), {3});
      nn::mse_loss(y, 1).backward();
      EXPECT_NEAR(snapshot(model), snapshot(reference));

      model.zero_grad();
      const std::vector<nn::Batch> batches = {{{.positional = {x.slice(0, 0, 1)}}},
                                              {{.positional = {x.slice(0, 1, 5)}}}};
      nn::mse_loss(parallel(batches).outputs.tensor(), 1).backward();
      EXPECT_NEAR(snapshot(model), snapshot(reference));
    }
    nn::Sequential model = two_layers(mesh_of_rank(world, 0), mesh_of_rank(world, 0));
    nn::mse_loss(nn::DataParallel(model, Grid{{0}, {1}})(x), 1).backward();
    EXPECT_NEAR(snapshot(model), snapshot(reference));
  });
}

TEST_CASE("tensors are broadcast together by source, and come back in their order", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const std::vector<DeviceMesh> homes = {mesh_of_rank(world, 0), mesh_of_rank(world, 1)};
    const Ranks sources = {0, 0, 1, 0, 1};
    std::vector<ShardTensor> tensors(5);
    for (int index = 0; index < 5; ++index)
      tensors[index] = full(whole(homes[sources[index]], {1000}), 1.0 * index);
    // Meshes of one backend draw their tickets from one counter.
    const DeviceMesh all(world, {-1}, on_backend());
    const auto exchanges_so_far = [&] {
      internal::ProcessGroup& group = *all.state().members;
      const internal::ProcessGroup::Request request =
          group.start(group.sign({.operation = "count"}), {});
      group.wait(request);
      return static_cast<int64_t>(request);
    };
    const auto messages_for = [&](int64_t bucket_bytes) {
      const int64_t before = exchanges_so_far();
      const std::vector<ShardTensor> copies =
          nn::broadcast_coalesced(tensors, {{0, 1}, {2, 3}}, {.bucket_bytes = bucket_bytes});
      const int64_t messages = exchanges_so_far() - before;
      for (int index = 0; index < 5; ++index) {
        EXPECT_EQ(copies[index].mesh().ranks(), {sources[index], sources[index] + 2});
        EXPECT_EQ(everywhere(copies[index]), Values(1000, index));
      }
      return messages;
    };
    messages_for(1);
    const int64_t saved = messages_for(1) - messages_for(1 << 20);
    EXPECT_EQ(saved, world.rank() % 2 == 0 ? 2 : 1);
  });
}

TEST_CASE("each bad list of devices has its own error on all ranks", "[ranks]") {
  on_ranks({4}, [](World& world) {
    nn::Sequential model = two_layers(mesh_of_rank(world, 0), mesh_of_rank(world, 1));
    const auto refuse = [&](const nn::Devices& devices, const std::string& words) {
      EXPECT_ERROR(nn::replicate(model, devices), "replicate", words);
      EXPECT_ERROR(nn::DataParallel(model, devices), "DataParallel", words);
    };
    refuse(Ranks{}, "[] is empty");
    refuse(Grid(1), "[[]] is empty");
    refuse({{0, 1}, {2}}, "unequal length");
    refuse({{0, 1}, {1, 2}}, "device 1 is shared by replicas 0 and 1");
    refuse({0, 1, 1}, "device 1 is a duplicate");
    refuse({0, 1, 2, 3, 4}, "more devices than exist");
    refuse({0, 7}, "device 7 in [0, 7] does not exist");
    refuse({{0, 2}, {1, 3}}, "2.weight is on device 1, which is missing from the first replica");
    EXPECT_ERROR(nn::DataParallel(model, Grid{{0, 1}}, {.output_device = 2}),
                 "output device 2 is outside");
    EXPECT_EQ(model.parameters()[2].tensor.mesh().ranks(), {1});
  });
}

}  // namespace
}  // namespace shardtensor::test
