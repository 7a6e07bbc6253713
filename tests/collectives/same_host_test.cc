#include <sys/wait.h>
#include <unistd.h>

#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "shardtensor/base/memory/shared_heap.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/p2p/message_sizes.h"
#include "shardtensor/mesh/mesh_state.h"
#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

// A matrix of int32 whose elements count up from `first`, in memory of any kind and order.
struct AnyMatrix {
  AnyMatrix(std::mt19937& random, int64_t rows, int64_t columns, int first) {
    if (random() % 3 == 0) std::swap(rows, columns);
    const int64_t pitch = columns + static_cast<int64_t>(random() % 2) * 5;
    const Shape shape = {rows, pitch};
    if (random() % 2 == 0) own.resize(shape.numel());
    Tensor all = own.empty() ? Tensor::empty(shape, DType::kInt32) : borrow(own.data(), shape);
    if (random() % 4 == 0 && !own.empty())
      all = borrow(own.data() + (rows - 1) * pitch, shape, {-pitch, 1});
    tensor = all.slice(1, 0, columns);
    if (random() % 4 == 0) tensor = tensor.transpose(0, 1);
    tensor.copy_from(from_vector(counting(first, 1), tensor.shape()));
  }

  std::vector<int32_t> counting(int first, int step) const {
    std::vector<int32_t> values(tensor.numel());
    for (int index = 0; index < std::ssize(values); ++index) values[index] = first + step * index;
    return values;
  }

  std::vector<int32_t> own;
  Tensor tensor;
};

TEST_CASE("any memory, strides and shapes arrive in row-major order, with many exchanges in flight",
          "[ranks]") {
  on_ranks({2, 3, 4}, [](World& world) {
    const auto group = DeviceMesh(world, {-1}, on_backend()).state().members;
    const int next = (world.rank() + 1) % world.size();
    const int before = (world.rank() + world.size() - 1) % world.size();
    std::mt19937 common(5);
    std::mt19937 own(world.rank());
    for (int round = 0; round < 12; ++round) {
      std::list<AnyMatrix> sent;
      std::list<std::pair<AnyMatrix, bool>> received;
      internal::ProcessGroup::Request last = 0;
      for (int flight = 0; flight <= round % 7; ++flight) {
        internal::P2POps ops;
        for (size_t pieces = 1 + common() % 2; pieces > 0; --pieces) {
          const int64_t rows = std::array{0, 3, 40, 150}[common() % 4];
          const int64_t columns = std::array{1, 70, 2100}[common() % 3];
          const bool adds = common() % 3 == 0;
          ops.sends.push_back(
              {next, sent.emplace_back(own, rows, columns, world.rank()).tensor.region()});
          received.emplace_back(AnyMatrix(own, rows, columns, 100), adds);
          ops.receives.push_back({before, received.back().first.tensor.region(),
                                  adds ? std::optional(ReduceOp::kSum) : std::nullopt});
        }
        if (round % 2 == 0) last = group->start(group->sign({.operation = "test"}), ops);
        if (round % 2 == 1) group->exchange(group->sign({.operation = "test"}), ops);
      }
      group->wait(last);
      for (const auto& [matrix, adds] : received)
        EXPECT_EQ(matrix.tensor.to_vector<int32_t>(),
                  matrix.counting(before + (adds ? 100 : 0), adds ? 2 : 1));
    }
  });
}

TEST_CASE("a late rank never takes what a sender has given up on and overwritten", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2},
                          {.backend = backend(), .timeout = std::chrono::milliseconds(200)});
    const Tensor data = Tensor::zeros({4 << 20}, DType::kInt32);
    const std::vector<internal::Transfer> transfers = {{1 - world.rank(), data.region()}};
    internal::ProcessGroup& group = *mesh.state().members;
    const auto request = group.start(
        group.sign({.operation = "test"}),
        world.rank() == 0 ? internal::P2POps{transfers, {}} : internal::P2POps{{}, transfers});
    if (world.rank() == 0) {
      EXPECT_ERROR(group.wait(request), "timed out");
      data.fill(1);
    }
    // Rank 1 sleeps, because a call on the world would finish the pending exchange first.
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1500));
    if (world.rank() == 1 && !error_of([&] { group.wait(request); }))
      EXPECT_EQ(std::ranges::max(data.to_vector<int32_t>()), 0);
    world.agree([] {});
  });
}

TEST_CASE("a move that is repeated follows its tensors' memory, strides and dtype", "[ranks]") {
  on_ranks({1, 2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardSpec spec(mesh, {world.size() * 2, 2}, {Shard(0)});
    std::vector<ShardTensor> kept;
    for (int turn = 0; turn < 8; ++turn) {
      const int first = turn * 100 + world.rank() * 4;
      const Tensor rows = from_vector({first, first + 1, first + 2, first + 3}, {2, 2});
      const Tensor local = Tensor::empty({2, 2}, turn % 4 < 2 ? DType::kInt32 : DType::kInt64);
      kept.push_back(from_local(turn % 2 == 0 ? local : local.transpose(0, 1), spec));
      kept.back().local().copy_from(rows.astype(local.dtype()));
      std::vector<int> expected(spec.shape().numel());
      std::iota(expected.begin(), expected.end(), turn * 100);
      EXPECT_EQ(kept.back().full_tensor().astype(DType::kInt32).to_vector<int>(), expected);
    }
  });
}

TEST_CASE("every message fits its slot, in a job of any size") {
  for (int ranks = 2; ranks <= 65536; ranks *= 2) {
    const internal::MessageSizes sizes(
        {.chunk_bytes = 256 << 10, .window = 2, .has_wide_tags = false, .eager_bytes = 4032},
        ranks);
    for (int64_t bytes = 0; bytes < 1 << 20; bytes += 16 + bytes / 8) {
      const auto [inlined, chunk_bytes] = sizes.cut(bytes, /*most_peers=*/0);
      EXPECT(inlined <= sizes.inline_bytes && chunk_bytes <= sizes.chunk_bytes_for(0));
      EXPECT(chunk_bytes == 0 ? inlined == bytes : inlined < bytes);
    }
  }
}

TEST_CASE("the shared heap keeps blocks apart, and joins the gaps that they leave") {
  const auto heap = internal::SharedHeap::make();
  if (heap == nullptr) return skip("no shared memory");
  std::mt19937 random(3);
  std::vector<std::span<char>> blocks;
  const auto release = [&](std::span<char> block) {
    EXPECT_EQ(std::ranges::count(block, static_cast<char>(block.size() | 1)), std::ssize(block));
    heap->release(block.data(), std::ssize(block));
  };
  for (int step = 0; step < 200; ++step) {
    const size_t bytes = 1 + random() % (step % 20 == 0 ? 5 << 20 : 90000);
    if (auto* memory = static_cast<char*>(heap->allocate(static_cast<int64_t>(bytes))))
      std::ranges::fill(blocks.emplace_back(memory, bytes), static_cast<char>(bytes | 1));
    std::ranges::shuffle(blocks, random);
    if (random() % 3 != 0 || blocks.empty()) continue;
    release(blocks.back());
    blocks.pop_back();
  }
  std::ranges::for_each(blocks, release);
  CHECK(heap->allocate(1 << 20) == heap->start());
}

TEST_CASE("the child of a fork can drop and make tensors without harm to its parent's") {
  internal::share_pool();
  Tensor sevens = Tensor::zeros({1 << 16}, DType::kInt32);
  sevens.fill(7);
  Tensor::zeros({1 << 16}, DType::kInt32);
  const pid_t child = fork();
  if (child == 0) {
    sevens = Tensor();
    release_cached_memory();
    _exit(Tensor::zeros({1 << 16}, DType::kInt32).to_vector<int32_t>().back());
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  EXPECT_EQ(sevens.to_vector<int32_t>(), std::vector<int32_t>(1 << 16, 7));
}

}  // namespace
}  // namespace shardtensor::test
