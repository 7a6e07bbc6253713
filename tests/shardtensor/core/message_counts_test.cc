#include <cmath>

#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

TEST_CASE("small collective calls send at most 2 log2(n) + 2 messages from any rank") {
  on_ranks({6, 12, 32}, [](World& world) {
    const int ranks = world.size();
    const auto expect_few = [&](const std::string& what, const std::function<ShardTensor()>& call,
                                float value) {
      set_context(what);
      const int64_t before = world.traffic().messages_sent;
      const ShardTensor result = call();
      const int64_t messages = world.traffic().messages_sent - before;
      EXPECT(static_cast<double>(messages) <= 2 * std::log2(ranks) + 2);
      EXPECT_EQ(result.local().to_vector<float>(), std::vector(result.local().numel(), value));
    };
    const DeviceMesh line(world, {-1});
    const DeviceMesh grid(world, {2, -1});
    const auto all = static_cast<float>(ranks);
    for (const int64_t columns : {2, 500}) {
      const auto ones = [&](const DeviceMesh& mesh, const std::vector<Placement>& placements) {
        const ShardSpec spec(mesh, {ranks + 1, columns}, placements);
        const Tensor local = Tensor::empty(spec.local_box().shape, DType::kFloat32);
        local.fill(1);
        return from_local(local, spec);
      };
      const auto expect_move = [&](const DeviceMesh& mesh, const std::vector<Placement>& from,
                                   const std::vector<Placement>& to, float value) {
        expect_few(
            to_string(from) + " to " + to_string(to),
            [&] { return ones(mesh, from).redistribute(to); }, value);
      };
      expect_move(line, {Shard(0)}, {Replicate()}, 1);
      expect_move(line, {Partial()}, {Replicate()}, all);
      expect_move(line, {Partial()}, {Shard(0)}, all);
      expect_move(grid, {Shard(0), Shard(1)}, {Replicate(), Replicate()}, 1);
      expect_move(grid, {Shard(0), Shard(0)}, {Shard(0), Replicate()}, 1);
      expect_move(grid, {Partial(), Partial()}, {Replicate(), Replicate()}, all);
      expect_move(grid, {Replicate(), Partial()}, {Shard(0), Replicate()}, all / 2);
      expect_move(grid, {Shard(1), Partial()}, {Replicate(), Replicate()}, all / 2);

      const ShardTensor x = ones(line, {Shard(0)});
      expect_few("broadcast", [&] { return scatter_tensor(x.local(), 0, line, {Replicate()}); }, 1);
      expect_few("sum", [&] { return sum(x); }, (all + 1) * static_cast<float>(columns));
      const ShardTensor weight =
          full(ShardSpec(line, {columns}, {Replicate()}), 1.0F).set_requires_grad();
      const ShardTensor loss = sum(x * weight);
      const auto gradient = [&] {
        loss.backward();
        return weight.grad();
      };
      expect_few("backward", gradient, all + 1);
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
