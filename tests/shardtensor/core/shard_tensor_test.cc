#include <algorithm>
#include <numeric>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/world_state.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

// Returns the bytes that all ranks together send while `fn` runs.
int64_t bytes_moved(const World& world, const std::function<void()>& fn) {
  const int64_t before = world.traffic().bytes_sent;
  fn();
  const std::vector<int64_t> sent =
      internal::gather_values(world.state().control(), "test", world.traffic().bytes_sent - before);
  return std::reduce(sent.begin(), sent.end());
}

Tensor part_for(const World& world, const std::vector<std::vector<float>>& parts) {
  return from_vector(parts[world.rank()], {std::ssize(parts[world.rank()])});
}

TEST_CASE("uneven local parts keep their boxes", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh line(world, {4}, on_backend());
    const ShardTensor x =
        from_local(part_for(world, {{0}, {1, 2, 3, 4}, {}, {5, 6, 7, 8, 9}}), line, {Shard(0)});
    EXPECT_EQ(x.shape(), {10});
    EXPECT_EQ(x.full_tensor().to_vector<float>(), {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});

    const Tensor part = part_for(world, {{1, 2}, {3}, {4}, {5}});
    const ShardTensor y =
        from_local(part, DeviceMesh(world, {2, 2}, on_backend()), {Shard(0), Shard(0)});
    EXPECT_EQ(y.full_tensor().to_vector<float>(), {1, 2, 3, 4, 5});
    const ShardTensor flat = y.redistribute(ShardSpec(line, {5}, {Shard(0)}));
    EXPECT_EQ(flat.full_tensor().to_vector<float>(), {1, 2, 3, 4, 5});
    EXPECT_EQ(from_local(part, line, {Shard(0)}).full_tensor().to_vector<float>(), {1, 2, 3, 4, 5});
  });
}

TEST_CASE("a move sends only what ranks need and do not hold", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const auto moved = [&](const std::vector<Placement>& from, const std::vector<Placement>& to) {
      return bytes_moved(world, [&] { zeros(ShardSpec(mesh, {48, 48}, from)).redistribute(to); });
    };
    EXPECT_EQ(moved({Shard(0), Shard(1)}, {Shard(1), Shard(0)}), 9216);
    EXPECT_EQ(moved({Shard(0), Shard(0)}, {Shard(1), Shard(1)}), 13824);
    EXPECT_EQ(moved({Shard(0), Replicate()}, {Replicate(), Shard(0)}), 18432);
    EXPECT_EQ(moved({Shard(0), Replicate()}, {Partial(), Partial()}), 0);
    // Cuts stay where their axes do.
    const ShardTensor uneven =
        zeros(ShardSpec(mesh, {9, 4}, {Shard(0), Replicate()}, {{1, 8}, {}}));
    EXPECT_EQ(bytes_moved(world, [&] { uneven.redistribute({Shard(0), Shard(1)}); }), 0);
  });
}

TEST_CASE("scattered shards own compact storage, and only they travel", "[ranks]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const int src = world.size() - 1;
    for (const Placement placement : {Shard(0), Shard(1), Replicate()}) {
      std::vector<float> host = arange({7, 5}).to_vector<float>();
      const int64_t received = world.traffic().bytes_received;
      const ShardTensor x =
          scatter_tensor(world.rank() == src ? borrow(host.data(), {7, 5}) : Tensor(), src, mesh,
                         {placement}, Cuts::balanced());
      const int64_t bytes = x.local().numel() * 4;
      EXPECT_EQ(world.traffic().bytes_received - received, world.rank() == src ? 0 : bytes);
      EXPECT(x.local().is_contiguous() && x.local().storage_offset() == 0);
      EXPECT_EQ(x.local().storage_bytes(), bytes);

      std::vector<float> expected;
      for_each_index(x.local_box(), [&](const Index& at) {
        expected.push_back(static_cast<float>(at[0] * 5 + at[1]));
      });
      std::ranges::fill(host, -1.0F);
      EXPECT_EQ(x.local().to_vector<float>(), expected);
      host = std::vector<float>();
      EXPECT_EQ(x.local().to_vector<float>(), expected);
    }
  });
}

TEST_CASE("what aliases does not depend on the layout", "[ranks]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const Tensor local = arange({2});
    const ShardTensor x = from_local(local, mesh, {Replicate()}, {2});
    const ShardTensor same = x.redistribute(x.spec());
    const Tensor whole = x.full_tensor();
    const Tensor gathered = x.gather(0);
    local.fill(7);
    EXPECT_EQ(x.local().to_vector<float>(), {7, 7});
    EXPECT_EQ(same.local().to_vector<float>(), {0, 1});
    EXPECT_EQ(whole.to_vector<float>(), {0, 1});
    if (world.rank() == 0) EXPECT_EQ(gathered.to_vector<float>(), {0, 1});
  });
}

TEST_CASE("factories and scatter give the same value under every placement", "[ranks]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const Placement placement :
         {Shard(0), Shard(1), Replicate(), Partial(), Partial(ReduceOp::kProduct),
          Partial(ReduceOp::kMin), Partial(ReduceOp::kMax)}) {
      const ShardSpec spec(mesh, {3, 2}, {placement});
      const ShardTensor ramp =
          from_function<int>(spec, [](const Shape& i) { return i[0] * 10 - i[1]; });
      EXPECT_EQ(ramp.full_tensor().to_vector<int>(), {0, -1, 10, 9, 20, 19});
      EXPECT_EQ(
          scatter_tensor(ramp.full_tensor(), 0, mesh, {placement}).full_tensor().to_vector<int>(),
          {0, -1, 10, 9, 20, 19});
      EXPECT_EQ(full(spec, -2.5).full_tensor().to_vector<double>(), std::vector<double>(6, -2.5));
      EXPECT_EQ(full_like(ramp, 4).full_tensor().to_vector<int>(), std::vector<int>(6, 4));
      EXPECT_EQ(zeros_like(ramp).full_tensor().to_vector<int>(), std::vector<int>(6, 0));
      EXPECT(empty_like(ramp).spec() == spec && empty(spec, DType::kInt8).dtype() == DType::kInt8);
      EXPECT_ERROR(full(spec, 256, DType::kUInt8), "full", "uint8", "256");
    }
  });
}

TEST_CASE("bad arguments throw on every rank and leave the mesh usable", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const bool is_odd = world.rank() == 1;
    const Tensor data = world.rank() == 0 ? arange({4, 2}) : Tensor();
    EXPECT_ERROR(scatter_tensor(data, 0, mesh, {Shard(2)}), "scatter_tensor", "dimension 2",
                 "-2 to 1");
    EXPECT_ERROR(scatter_tensor(data, 0, mesh, {Shard(0), Shard(1)}), "2 placements");
    EXPECT_ERROR(scatter_tensor(data, 1, mesh, {Shard(0)}), "rank 1", "undefined");
    EXPECT_ERROR(scatter_tensor(data, 9, mesh, {Shard(0)}), "src is 9");
    EXPECT_ERROR(scatter_tensor(data, world.rank(), mesh, {Shard(0)}), "disagree on src");
    EXPECT_ERROR(scatter_tensor(data, 0, mesh, {Shard(0)}, {{4}, {}}), "cuts [4]");
    EXPECT_ERROR(from_local(arange({2, is_odd ? 3 : 2}), mesh, {Shard(0)}), "from_local", "[2, 3]",
                 "[2, 2]");
    EXPECT_ERROR(from_local(arange({is_odd ? 3 : 2}), mesh, {Replicate()}), "dimension 0");
    EXPECT_ERROR(
        from_local(Tensor::zeros({2}, is_odd ? DType::kInt8 : DType::kBool), mesh, {Shard(0)}),
        "int8", "bool");
    EXPECT_ERROR(from_local(arange(is_odd ? Shape{2, 2} : Shape{2}), mesh, {Shard(0)}),
                 "number of dimensions");
    EXPECT_ERROR(from_local(data, mesh, {Shard(0)}), "rank 1", "undefined");
    EXPECT_ERROR(from_local(Tensor::empty({0, INT64_MAX / 2 + 1}, DType::kBool), mesh, {Shard(1)}),
                 "overflows");

    const ShardTensor x = scatter_tensor(data, 0, mesh, {Shard(0)});
    EXPECT_ERROR(x.redistribute(ShardSpec(mesh, {2, 4}, {Shard(0)})), "[4, 2]", "[2, 4]");
    EXPECT_ERROR(x.redistribute(ShardSpec(DeviceMesh(World::alone(), {1}), {4, 2}, {Shard(0)})),
                 "different worlds");
    EXPECT_ERROR(x.gather(-1), "dst is -1");
    EXPECT_ERROR(x.item<float>(), "8 elements");
    EXPECT_ERROR(zeros(ShardSpec(mesh, {}, {Partial()})).item<float>(), "Partial(sum)",
                 "Replicate()");
    EXPECT_ERROR(ShardTensor().full_tensor(), "undefined");
    EXPECT_EQ(sum(x).item<int>(), 28);
  });
}

TEST_CASE("10,000 moves of changing sizes add no plan", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto move = [&](int64_t turn) {
      empty(ShardSpec(mesh, {1 + turn % 101, 1 + turn / 101}, {Shard(0)}), DType::kInt8)
          .redistribute({Shard(1)});
    };
    move(0);
    const PlanCacheStats first = world.agree(plan_cache_stats);
    for (int64_t turn = 1; turn <= 10000; ++turn) move(turn);
    const PlanCacheStats last = world.agree(plan_cache_stats);
    EXPECT(last.entries == first.entries && last.misses == first.misses);
    EXPECT(last.hits >= first.hits + 10000);
  });
}

TEST_CASE("a move needs its input, its output and at most 64 MiB", "[ranks]") {
  if (!are_ranks_processes()) return;
  on_ranks({2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1, 2}, on_backend());
    using Placements = std::vector<Placement>;
    for (const auto& [from, to] :
         {std::pair<Placements, Placements>{{Shard(1), Shard(1)}, {Replicate(), Shard(2)}},
          {{Replicate(), Partial()}, {Replicate(), Replicate()}},
          {{Shard(0), Partial()}, {Shard(2), Shard(1)}}}) {
      const ShardTensor x = zeros(ShardSpec(mesh, {80, 1024, 1024}, from), DType::kFloat32);
      reset_peak_memory();
      const ShardTensor y = x.redistribute(to);
      EXPECT(memory_stats().peak_bytes_in_use - memory_stats().bytes_in_use <= 64 << 20);
    }
    release_cached_memory();
  });
}

}  // namespace
}  // namespace shardtensor::test
