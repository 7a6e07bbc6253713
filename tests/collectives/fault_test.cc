#include <chrono>
#include <thread>

#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

// Runs `call` on a fresh mesh. Every rank has to throw, in that call or the next, and in every
// later one.
void expect_failure(World& world,
                    const std::function<void(const DeviceMesh&, bool is_faulty)>& call,
                    std::initializer_list<std::string> words) {
  const DeviceMesh mesh(world, {-1}, {.backend = backend(), .timeout = std::chrono::seconds(30)});
  const ShardTensor x = zeros(ShardSpec(mesh, {12}, {Shard(0)}));
  record_error(
      [&] {
        call(mesh, world.rank() == world.size() - 1);
        sum(x);
      },
      words, __FILE__, __LINE__);
  record_error([&] { sum(x); }, words, __FILE__, __LINE__);
}

ShardTensor rows(const DeviceMesh& mesh, const Shape& shape, DType dtype = DType::kFloat32) {
  return zeros(ShardSpec(mesh, shape, {Shard(0)}), dtype);
}

TEST_CASE("ranks that disagree all throw, naming what differs", "[ranks]") {
  on_ranks({2, 3, 4}, [](World& world) {
    expect_failure(world,
                   [](const DeviceMesh& mesh, bool is_faulty) {
                     is_faulty ? max(rows(mesh, {8})) : sum(rows(mesh, {8}));
                   },
                   {"operation", "max", "sum"});
    expect_failure(world,
                   [](const DeviceMesh& mesh, bool is_faulty) {
                     rows(mesh, {8}, is_faulty ? DType::kInt32 : DType::kFloat32).full_tensor();
                   },
                   {"dtype", "int32", "float32"});
    expect_failure(world,
                   [](const DeviceMesh& mesh, bool is_faulty) {
                     sum(rows(mesh, {8}, is_faulty ? DType::kFloat64 : DType::kFloat32));
                   },
                   {"dtype", "float64", "float32"});
    // One rank has megabytes where the others have bytes, and no buffer may be overrun.
    expect_failure(world,
                   [](const DeviceMesh& mesh, bool is_faulty) {
                     rows(mesh, {12, is_faulty ? 400000 : 1}).full_tensor();
                   },
                   {"global shape", "in this call, rank"});
    expect_failure(
        world,
        [](const DeviceMesh& mesh, bool is_faulty) {
          zeros(ShardSpec(mesh, {8}, {Partial(is_faulty ? ReduceOp::kMax : ReduceOp::kSum)}))
              .full_tensor();
        },
        {"reduction", "max"});
    expect_failure(world,
                   [](const DeviceMesh& mesh, bool is_faulty) {
                     rows(mesh, {12, 12}).redistribute({is_faulty ? Shard(1) : Replicate()});
                   },
                   {"placements"});

    // A new mesh connects afresh.
    EXPECT_EQ(
        sum(full(ShardSpec(DeviceMesh(world, {-1}, on_backend()), {5}, {Shard(0)}), 2)).item<int>(),
        10);
  });
}

TEST_CASE("a disagreement that moves nothing is caught by the next call", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    expect_failure(world,
                   [](const DeviceMesh& mesh, bool is_faulty) {
                     if (is_faulty) rows(mesh, {0, 4}).full_tensor();
                   },
                   {"the operation", "full_tensor", "sum"});
  });
}

TEST_CASE("a rank that skips a call is named at the deadline", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1},
                          {.backend = backend(), .timeout = std::chrono::milliseconds(300)});
    const ShardTensor x = rows(mesh, {6, 100000});
    if (world.rank() != 1) {
      EXPECT_ERROR(x.full_tensor(), "full_tensor", "timed out", "waiting for rank 1");
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(900));
    }
    world.agree([] {});
    const std::optional<Error> error = error_of([&] { sum(x); });
    EXPECT(error && error->code() == ErrorCode::kTimeout);
  });
}

TEST_CASE("ranks that wait in a line for a slow one are not deadlocked", "[ranks]") {
  on_ranks({4}, [](World& world) {
    // Each rank waits in a different call, on either channel, and long enough to send a probe.
    const DeviceMesh mesh(world, {4}, on_backend());
    const auto pair = [&](int first) {
      return full(ShardSpec(DeviceMesh::from_ranks(world, {2}, {first, first + 1}, on_backend()),
                            {2, 200000}, {Shard(0)}),
                  1);
    };
    const ShardTensor front = pair(0);
    const ShardTensor middle = pair(1);
    if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1400));
    front.gather(0);
    const ShardTensor moved = middle.redistribute({Shard(1)});
    world.agree([] {});
    EXPECT_EQ(sum(moved.redistribute(ShardSpec(mesh, {2, 200000}, {Shard(1)}))).item<int>(),
              400000);
  });
}

TEST_CASE("a ring of ranks that wait on different meshes is found", "[ranks]") {
  on_ranks({3}, [](World& world) {
    std::vector<ShardTensor> shared;
    shared.reserve(3);
    for (int first = 0; first < 3; ++first) {
      const auto pair = DeviceMesh::from_ranks(world, {2}, {first, (first + 1) % 3}, on_backend());
      shared.push_back(rows(pair, {2}));
    }
    const std::optional<Error> error = error_of([&] { shared[world.rank()].gather(world.rank()); });
    EXPECT(error && error->code() == ErrorCode::kMismatch);
    world.agree([] {});
  });
}

TEST_CASE("ranks that catch a deadlock and meet in agree keep their world", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const ShardTensor x = rows(DeviceMesh(world, {3}, on_backend()), {3});
    if (world.rank() != 1) EXPECT_ERROR(sum(x), "the operation", "agree", "sum");
    world.agree([] {});
    // The failure that rank 1 has yet to meet is no reason to cut this wait short.
    world.agree([&] {
      if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    });
    EXPECT_ERROR(sum(x), "the operation", "agree");
  });
}

TEST_CASE("a fault that one rank meets alone reaches the others", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    for (const bool goes_on : {false, true}) {
      const DeviceMesh mesh(world, {-1}, on_backend());
      const ShardTensor x = rows(mesh, {6});
      if (world.rank() == 1) EXPECT_ERROR(from_local(arange({7}), x.spec()), "from_local", "[7]");
      if (world.rank() != 1 || goes_on) EXPECT_ERROR(sum(x), "sum", "rank");
      world.agree([] {});
    }

    // Rank 0 alone is to hold more than any machine has.
    const DeviceMesh mesh(world, {-1}, on_backend());
    float one = 1;
    const ShardSpec vast(mesh, {int64_t{6} << 50}, {Shard(0)});
    const ShardTensor x = from_local(borrow(&one, vast.local_box().shape, {0}), vast);
    const std::optional<Error> error = error_of([&] { x.gather(0); });
    EXPECT(error && error->code() == ErrorCode::kOutOfMemory);
    world.agree([] {});
  });
}

TEST_CASE("a lone fault on a sub-mesh reaches ranks that wait on its parent", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, {.names = {"y", "x"}, .backend = backend()});
    if (world.rank() == 1) {
      EXPECT_ERROR(from_local(arange({7}), mesh["x"], {Shard(0)}, {4}), "from_local");
    } else {
      EXPECT_ERROR(sum(zeros(ShardSpec(mesh, {4}, {Shard(0), Shard(0)}))), "rank 1", "from_local");
    }
    world.agree([] {});
  });
}

TEST_CASE("an error that every rank meets does not reach back into a slow rank's move", "[ranks]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    const DeviceMesh pair(world, {2}, on_backend());
    const ShardTensor x = full(ShardSpec(mesh, {8}, {Shard(0)}), 1);
    if (world.rank() == 3) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    x.redistribute(ShardSpec(pair, {8}, {Shard(0)}));
    EXPECT_ERROR(from_local(arange({9}), x.spec()), "from_local");
    EXPECT_EQ(sum(x).item<int>(), 8);
  });
}

TEST_CASE("an error within agree reaches ranks that wait for the thrower", "[ranks]") {
  on_ranks({2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto load = [&] { return world.rank() == 1 ? load_npy("absent.npy") : Tensor(); };
    EXPECT_ERROR(world.agree(load), "absent.npy");
    EXPECT_EQ(sum(rows(mesh, {4})).item<int>(), 0);
    EXPECT_ERROR(world.agree([&] { scatter_tensor(load(), 1, mesh, {Shard(0)}); }), "absent.npy",
                 "(on rank 1)");
  });
}

TEST_CASE("a bad argument on one rank does not pair later calls wrongly", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const ShardTensor x = rows(DeviceMesh(world, {2}, on_backend()), {4, 4});
    if (world.rank() == 1) EXPECT_ERROR(x.redistribute({Shard(7)}), "dimension 7");
    EXPECT_ERROR(x.redistribute({Shard(1)}), "rank 1 fell out of step through an error");
    world.agree([] {});
  });
}

TEST_CASE("a lone fault within agree leaves the mesh working", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    std::vector<int64_t> lengths(world.size());
    lengths[1] = int64_t{1} << 50;
    const ShardSpec lopsided(mesh, {lengths[1]}, {Shard(0)}, {lengths});
    for (int repeat = 0; repeat < 3; ++repeat) {
      EXPECT_ERROR(world.agree([&] { return zeros(lopsided); }), "cannot allocate", "rank 1");
      EXPECT_EQ(sum(full(ShardSpec(mesh, {8}, {Shard(0)}), 1)).item<int>(), 8);
    }
  });
}

TEST_CASE("a failure on one route leaves a slow mesh on another alone", "[ranks]") {
  if (!has_backend(Backend::kGloo)) return skip("only Gloo offers a second route");
  on_ranks({3}, [](World& world) {
    const ShardTensor x = rows(DeviceMesh(world, {3}, on_backend()), {3});
    const ShardTensor doomed = rows(DeviceMesh(world, {2}, {.network_interface = "lo"}), {2});
    if (world.rank() < 2) EXPECT_ERROR(world.rank() == 0 ? sum(doomed) : max(doomed), "operation");
    if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    EXPECT_EQ(sum(x).item<int>(), 0);
    world.agree([] {});
  });
}

TEST_CASE("after an error that every rank meets, the mesh works", "[ranks]") {
  on_ranks({1, 2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = full(ShardSpec(mesh, {8}, {Shard(0)}), 1);
    for (int repeat = 0; repeat < 300; ++repeat) {
      EXPECT_ERROR(from_local(arange({9}), x.spec()), "from_local", "[9]");
      EXPECT_ERROR(x.redistribute({Shard(1)}), "redistribute", "dimension 1");
      EXPECT_EQ(sum(x).item<int>(), 8);
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
