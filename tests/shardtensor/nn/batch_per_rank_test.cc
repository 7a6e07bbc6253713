#include <memory>
#include <optional>
#include <utility>

#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

nn::Linear seeded_linear(const DeviceMesh& mesh) {
  manual_seed(mesh.world(), 5);
  return {mesh, 6, 2, kDouble};
}

// Replica i has i % 3 * 2 + i / 3 rows of the batch, so the first has none.
Tensor rows_of_replica(const Tensor& batch, int replica) {
  int64_t start = 0;
  for (int before = 0; before < replica; ++before) start += before % 3 * 2 + before / 3;
  return batch.slice(0, start, start + replica % 3 * 2 + replica / 3);
}

TEST_CASE("different batches on different ranks are refused", "[ranks][devices]") {
  on_ranks({2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Linear net = seeded_linear(mesh);
    nn::DataParallel model(net, mesh);
    EXPECT_ERROR(model(wavy({8, 6}, world.rank())), "DataParallel", "ranks 0 and 1", "from_local");
    EXPECT_ERROR(model(wavy({8 + world.rank(), 6}, 0)), "from_local");
    EXPECT_ERROR(model.scatter(nn::Map{{"y", wavy({8, 2}, world.rank())}}), "from_local");
    const Tensor nearly = wavy({9000, 6}, 0);
    if (world.rank() == world.size() - 1) nearly.slice({{8999, 5}, {1, 1}}).fill(2);
    EXPECT_ERROR(model(nearly), "from_local");

    // The order of the elements in memory does not count.
    const Tensor same = wavy({9000, 6}, 0);
    const Tensor by_columns = same.transpose(0, 1).clone().transpose(0, 1);
    EXPECT_EQ(model(world.rank() == 0 ? same : by_columns).shape(), (Shape{9000, 2}));
  });
}

TEST_CASE("a batch per rank, of any sizes, trains as the joined batch does", "[ranks][devices]") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    for (const int domain : {1, 2}) {
      if (world.size() % domain != 0 || world.size() == domain) continue;
      const DeviceMesh mesh(world, {-1, domain}, on_backend());
      const int replicas = world.size() / domain;
      int64_t rows = 0;
      for (int replica = 0; replica < replicas; ++replica) rows += replica % 3 * 2 + replica / 3;
      const Tensor x = wavy({rows, 6}, 1);
      const Tensor y = wavy({rows, 2}, 2);
      const DeviceMesh alone = mesh_of_rank(world, 0);
      nn::Linear reference = seeded_linear(alone);
      nn::mse_loss(reference(replicated(x, alone)), replicated(y, alone)).backward();

      nn::Linear net = seeded_linear(mesh);
      nn::DataParallel model(net, mesh, {.domain = {Shard(1)}});
      const int own = world.rank() / domain;
      const nn::Value batch = model.from_local(nn::List{rows_of_replica(x, own), 3});
      EXPECT_EQ(batch[1].number<int>(), 3);
      nn::mse_loss(model(batch[0].tensor()), model.from_local(rows_of_replica(y, own))).backward();
      EXPECT_NEAR(snapshot(net), snapshot(reference));
      if (domain > 1) EXPECT_ERROR(model.from_local(wavy({2, 6}, world.rank())), "share replica 0");
    }
  });
}

TEST_CASE("a batch on a rank that is in no replica is refused", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    nn::Linear net = seeded_linear(mesh_of_rank(world, 2));
    const nn::DataParallel model(net, {2, 0});
    const Tensor own = wavy({1 + world.rank(), 6}, world.rank());
    EXPECT_ERROR(model.from_local(own), "rank 1 is in no replica");
    const ShardTensor x = model.from_local(world.rank() == 1 ? Tensor() : own);
    Values expected = wavy({3, 6}, 2).to_vector<double>();
    std::ranges::copy(wavy({1, 6}, 0).to_vector<double>(), std::back_inserter(expected));
    EXPECT_EQ(everywhere(x), expected);
  });
}

TEST_CASE("a ready batch that no replica would run is refused", "[ranks][devices]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Linear net = seeded_linear(mesh);
    nn::DataParallel model(net, mesh);
    const nn::Batch own = {{.positional = {wavy({2, 6}, world.rank())}}};
    EXPECT_ERROR(model(std::vector{own}), "rank 1 holds as batch 0");
    std::vector<nn::Batch> batches(world.size());
    batches[world.rank()] = own;
    EXPECT_EQ(model(batches).outputs.tensor().shape(), (Shape{2 * world.size(), 2}));
  });
}

TEST_CASE("a wrapper follows its module when that moves, and throws once it is gone", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    auto first = std::make_unique<nn::Linear>(seeded_linear(mesh));
    nn::DataParallel model(*first, mesh);
    const nn::Replicas replicas = nn::replicate(*first, mesh);
    const ShardTensor x = model.scatter(wavy({4, 6}, 0)).tensor();
    const Values expected = everywhere(model(x));

    std::optional<nn::Linear> moved = std::move(*first);
    first.reset();
    EXPECT_EQ(everywhere(model(x)), expected);
    EXPECT_EQ(everywhere(replicas(x)), expected);
    EXPECT_EQ(model.parameters().size(), 2U);

    moved.reset();
    EXPECT_ERROR(model(x), "DataParallel", "destroyed");
    EXPECT_ERROR(model.state_dict(), "destroyed");
    EXPECT_ERROR(model.eval(), "destroyed");
    EXPECT_ERROR(replicas(x), "Replicas", "destroyed");
  });
}

}  // namespace
}  // namespace shardtensor::test
