#include <absl/strings/str_split.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "shardtensor/planner/routes/halo_plan.h"
#include "shardtensor/planner/routes/plan_cache.h"
#include "shardtensor/planner/routes/redistribution_route.h"
#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

using internal::CommPlan;
using internal::Layout;
using internal::MeshTopology;
using internal::PlanKey;

Layout layout(const Shape& grid, const Shape& shape, const std::vector<Placement>& placements) {
  return {"test", MeshTopology(grid), shape, placements};
}

CommPlan bind_for(const Layout& source, const Layout& target, int rank) {
  return internal::RedistributionRoute(PlanKey(source, target)).bind(source, target, rank).plan;
}

// Consumes `text` up to the end of the next array of that name, and returns its items.
std::vector<std::string> take_array(std::string& text, const std::string& name) {
  const size_t first = text.find('[', text.find('"' + name + '"')) + 1;
  const size_t last = text.find(']', first);
  const std::string items = text.substr(first, last - first);
  text.erase(0, last);
  return absl::StrSplit(items, absl::ByAnyChar(",\""), absl::SkipEmpty());
}

Shape take_numbers(std::string& text, const std::string& name) {
  Shape numbers;
  for (const std::string& item : take_array(text, name)) numbers.push_back(std::stoll(item));
  return numbers;
}

TEST_CASE("default cuts match DTensor's 300 layouts") {
  const char* folder = std::getenv("SHARDTENSOR_TEST_DATA");
  if (folder == nullptr) {
    skip("SHARDTENSOR_TEST_DATA is not set");
    return;
  }
  std::ifstream file(std::string(folder) + "/dtensor_layouts.jsonl");
  int count = 0;
  for (std::string line; std::getline(file, line); ++count) {
    CAPTURE(line);
    const Shape shape = take_numbers(line, "shape");
    const Shape grid = take_numbers(line, "mesh");
    std::vector<Placement> placements;
    for (const std::string& text : take_array(line, "placements")) {
      placements.push_back(internal::parse_placement(text));
    }
    const Layout ours = layout(grid, shape, placements);
    for (int rank = 0; rank < grid.numel(); ++rank) {
      const Box box = ours.box_at(ours.topology().coordinate_at(rank));
      Shape offset = take_numbers(line, "offset");
      for (int dim = 0; dim < shape.size(); ++dim) {
        if (box.shape[dim] == 0) offset[dim] = box.offset[dim];
      }
      EXPECT_EQ(box, {offset, take_numbers(line, "shape")});
    }
  }
  CHECK(count == 300);
}

TEST_CASE("counts beyond 32 bits plan without wrapping") {
  const Shape shape = {65536, 32769};
  int64_t elements = 0;
  for (int rank = 0; rank < 2; ++rank) {
    const CommPlan plan =
        bind_for(layout({2}, shape, {Shard(0)}), layout({2}, shape, {Shard(1)}), rank);
    for (const internal::Message& message : plan.receives) {
      EXPECT_EQ(message.cells.box.offset, {message.peer * int64_t{32768}, 0});
      elements += message.cells.box.shape.numel();
    }
  }
  CHECK(elements == 2147549184);
}

TEST_CASE("on 65,536 ranks a plan has only the rank's own peers") {
  const Layout grid = layout({256, 256}, {2560, 2560}, {Shard(0), Shard(1)});
  const CommPlan swap =
      bind_for(grid, layout({256, 256}, {2560, 2560}, {Shard(1), Shard(0)}), 3 * 256 + 7);
  REQUIRE(swap.sends.size() == 1);
  REQUIRE(swap.receives.size() == 1);
  CHECK(swap.sends[0].peer == 7 * 256 + 3);
  CHECK(swap.most_peers == 1);

  const internal::HaloPlan halo =
      internal::plan_halo(grid, {.width = {1, 1}, .boundary = {Periodic(), Periodic()}}, {0, 0});
  std::vector<int> peers;
  peers.reserve(halo.exchange.receives.size());
  for (const auto& receive : halo.exchange.receives) peers.push_back(receive.peer);
  EXPECT_EQ(peers, {65535, 65280, 65281, 255, 1, 511, 256, 257});
  CHECK(halo.exchange.sends.size() == 8);
  EXPECT_EQ(halo.independent, {{2, 2}, {8, 8}});
}

TEST_CASE("a dimension that several axes shard needs no list of its pieces") {
  // Such a list would take 8 GiB.
  const int64_t side = 1 << 15;
  const Layout nested = layout({side, side}, {3 * side * side}, {Shard(0), Shard(0)});
  EXPECT_EQ(nested.box_at({5, 7}), {{3 * (5 * side + 7)}, {3}});
  CHECK(internal::plan_halo(nested, {.width = {1}, .boundary = {Periodic()}}, {5, 7})
            .exchange.sends.size() == 2);

  const auto cut = [](const Cuts& cuts) {
    return Layout("test", MeshTopology({2, 3}), {8}, {Shard(0), Shard(0)}, cuts);
  };
  CHECK(cut({}) == cut({{2, 2, 0, 2, 2, 0}}));
  CHECK(cut(Cuts::balanced()) == cut({{2, 2, 1, 1, 1, 1}}));
  CHECK(cut(Cuts::balanced()).hash() != cut({}).hash());
}

TEST_CASE("keys leave out sizes and keep all else") {
  const auto key = [](const Shape& shape, const std::vector<int>& ranks, Placement second) {
    const MeshTopology topology({2, 1}, ranks);
    return PlanKey({"test", topology, shape, {Shard(0), second}},
                   layout({2}, shape, {Replicate()}));
  };
  const PlanKey base = key({4, 4}, {0, 1}, Shard(1));
  CHECK(base == key({0, 99}, {}, Shard(-1)));
  CHECK(base.hash() == key({0, 99}, {}, Shard(-1)).hash());
  CHECK(base != key({4, 4}, {1, 0}, Shard(1)));
  CHECK(base != key({4, 4, 4}, {0, 1}, Shard(1)));
  CHECK(base != key({4, 4}, {0, 1}, Partial()));
}

TEST_CASE("the plan cache drops the least recently used, from any thread") {
  internal::PlanCache cache(2);
  const auto get = [&](int ranks) {
    cache.get(PlanKey(layout({ranks}, {8}, {Shard(0)}), layout({ranks}, {8}, {Replicate()})));
  };
  for (const int ranks : {1, 2, 1, 3, 1, 2}) get(ranks);
  CHECK(cache.stats().hits == 2);
  CHECK(cache.stats().misses == 4);
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int turn = 0; turn < 1000; ++turn) get(1 + turn % 3);
      });
    }
  }
  CHECK(cache.stats().hits + cache.stats().misses == 4006);
  CHECK(cache.stats().entries == 2);
}

}  // namespace
}  // namespace shardtensor::test
