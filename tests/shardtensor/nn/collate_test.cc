#include <numeric>

#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

using Counts = std::vector<int64_t>;

// Finds the least possible size of the largest batch by trying every cut.
int64_t lightest_heaviest(std::span<const int64_t> sizes, int batches) {
  int64_t best = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  int64_t first = 0;
  for (size_t count = 1; batches > 1 && count < sizes.size(); ++count) {
    first += sizes[count - 1];
    best = std::min(best, std::max(first, lightest_heaviest(sizes.subspan(count), batches - 1)));
  }
  return best;
}

TEST_CASE("the heaviest batch is as light as any cut makes it") {
  EXPECT_EQ(nn::balanced_counts({5, 4, 9, 2, 1}, 3), {2, 1, 2});
  EXPECT_EQ(nn::balanced_counts({3, 8}, 4), {1, 1});
  EXPECT_ERROR(nn::balanced_counts({1}, 0), "devices");
  EXPECT_ERROR(nn::balanced_counts({1, -1}, 2), "-1");
  Random random(7);
  for (int trial = 0; trial < 500; ++trial) {
    Counts sizes(random.between(1, 9));
    for (int64_t& size : sizes) size = random.between(0, random.chance(20) ? 50 : 6);
    const int devices = random.between(1, 5);
    const Counts counts = nn::balanced_counts(sizes, devices);
    REQUIRE(counts.size() == std::min<size_t>(devices, sizes.size()));
    REQUIRE(std::accumulate(counts.begin(), counts.end(), int64_t{0}) == std::ssize(sizes));
    int64_t heaviest = 0;
    auto next = sizes.begin();
    for (const int64_t count : counts) {
      REQUIRE(count > 0);
      heaviest = std::max(heaviest, std::accumulate(next, next + count, int64_t{0}));
      next += count;
    }
    REQUIRE(heaviest == lightest_heaviest(sizes, devices));
  }
}

// Graph g is a ring whose node i has the feature g + i, and whose target is g.
std::vector<nn::Sample> rings(const Counts& sizes) {
  std::vector<nn::Sample> samples;
  for (const int64_t size : sizes) {
    const auto graph = static_cast<double>(samples.size());
    Values features(size);
    std::iota(features.begin(), features.end(), graph);
    Counts next(size);
    for (int64_t node = 0; node < size; ++node) next[node] = (node + 1) % size;
    samples.push_back(
        {{{from_vector(features, {size})}, {{"next", from_vector(next, {size})}}}, graph});
  }
  return samples;
}

TEST_CASE("a graph's rows are its nodes, even if all its inputs are named") {
  const nn::Map graph = {{"edges", from_vector<int64_t>({0, 3}, {1, 2})},
                         {"x", arange({4})},
                         {"table", nn::Value(arange({7})).unsplit()}};
  std::vector<nn::Sample> samples(2, {{.named = graph}});
  const nn::Arguments batch = nn::collate_balanced(samples, 1, {{"edges"}})[0].inputs;
  EXPECT_EQ(batch["edges"].plain().to_vector<int64_t>(), {0, 3, 4, 7});
  EXPECT_EQ(batch["table"].plain().numel(), 7);
  for (nn::Sample& sample : samples) sample.inputs.named["lengths"] = arange({1});
  EXPECT_ERROR(nn::collate_balanced(samples, 1, {{"edges"}}), "rows_from");
  EXPECT_EQ(nn::collate_balanced(samples, 1, {{"edges"}, "graph", "x"})[0]
                .inputs["graph"]
                .plain()
                .numel(),
            8);
}

TEST_CASE("graphs of unequal size train as on one device", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const Counts& sizes : {Counts{5, 4, 9, 2, 1}, Counts{3, 2}}) {
      Custom model;
      const ShardTensor w = model.register_parameter("w", full(whole(mesh, {}), 0.5));
      model.fn = [&](const nn::Arguments& in) {
        const ShardTensor& x = in[0].tensor();
        const ShardTensor& graph = in["graph"].tensor();
        const ShardTensor sums = zeros(whole(x.mesh(), {max(graph).item<int64_t>() + 1}));
        return index_add(sums, 0, graph, w * x * index_select(x, 0, in["next"].tensor()));
      };
      const std::vector<nn::Batch> batches =
          nn::collate_balanced(rings(sizes), world.size(), {{"next"}, "graph"});
      EXPECT_EQ(batches.size(), std::min<size_t>(sizes.size(), world.size()));
      const auto [outputs, targets] = nn::DataParallel(model, mesh)(batches);
      nn::mse_loss(outputs.tensor(), targets.tensor()).backward();

      Values expected;
      double gradient = 0;
      for (int graph = 0; graph < std::ssize(sizes); ++graph) {
        double products = 0;
        for (int node = 0; node < sizes[graph]; ++node)
          products += static_cast<double>((graph + node) * (graph + (node + 1) % sizes[graph]));
        expected.push_back(products / 2);
        gradient += 2 * (products / 2 - graph) * products / static_cast<double>(sizes.size());
      }
      EXPECT_NEAR(values_in(outputs.tensor()), expected);
      EXPECT_NEAR(values_in(w.grad()), {gradient});
    }
  });
}

TEST_CASE("replicas of ready batches may take different paths, and one's error reaches all",
          "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Custom model;
    std::vector<ShardTensor> weights;
    for (const char* name : {"a", "b", "c"})
      weights.push_back(model.register_parameter(name, full(whole(mesh, {}), 1.0)));
    model.fn = [&](const nn::Arguments& in) {
      return sum(in[0].tensor() * weights[in["path"].number<int>()]);
    };
    nn::DataParallel parallel(model, mesh);
    std::vector<nn::Batch> batches = {{{{arange({3})}, {{"path", 0}}}},
                                      {{{arange({2, 3})}, {{"path", 1}}}}};
    sum(parallel(batches).outputs.tensor()).backward();
    EXPECT_EQ(snapshot(model), {1, 1, 1, 3, 15});
    batches[1].inputs.named.clear();
    EXPECT_ERROR(parallel(batches), "path");
    batches.resize(4);
    EXPECT_ERROR(parallel(batches), "4 batches for 3 replicas");
  });
}

}  // namespace
}  // namespace shardtensor::test
