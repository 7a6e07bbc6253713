#include <algorithm>
#include <filesystem>
#include <stdexcept>

#include "shardtensor/collectives/bootstrap/interfaces.h"
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

TEST_CASE("agree returns a result, or throws the lowest rank's error on all", "[ranks]") {
  on_any_ranks([](World& world) {
    EXPECT_EQ(world.agree([&] { return world.rank() * 2; }), world.rank() * 2);
    const int first = world.size() / 2;
    const std::optional<Error> error = error_of([&] {
      world.agree([&] {
        if (world.rank() == first) load_npy("/absent/100%s.npy");
        if (world.rank() > first) throw std::runtime_error("later");
      });
    });
    EXPECT(error && error->code() == ErrorCode::kIo);
    EXPECT(error && std::string(error->what()).find("100%s.npy") != std::string::npos);
    EXPECT_ERROR(world.agree([&] { return std::vector<int>(1).at(world.rank() == 0 ? 1 : 0); }),
                 "range");
  });
}

TEST_CASE("run_ranks rethrows the first error and frees the ranks that waited") {
  for (const bool has_mesh : {false, true}) {
    const auto throw_on_one = [&](World& world) {
      if (!has_mesh && world.rank() == 2) throw std::logic_error("mine");
      const DeviceMesh mesh(world, {-1});
      if (world.rank() == 2) throw std::logic_error("mine");
      sum(zeros(ShardSpec(mesh, {4}, {Shard(0)})));
    };
    CHECK_THROWS_AS(run_ranks(3, throw_on_one), std::logic_error);
  }
  EXPECT_ERROR(run_ranks(0, [](World&) {}), "run_ranks", "0");
}

TEST_CASE("a tensor outlives its job") {
  std::vector<ShardTensor> kept(2);
  run_ranks(2, [&](World& world) {
    kept[world.rank()] = scatter_tensor(arange({4}), 0, DeviceMesh(world, {2}), {Shard(0)});
  });
  EXPECT_EQ(kept[1].local().to_vector<float>(), {2, 3});
  EXPECT_ERROR(kept[1].full_tensor(), "full_tensor", "job has ended");
}

TEST_CASE("a rank that ends at once loses none of what it sent, and leaves no descriptor") {
  const auto descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const auto before = descriptors();
  for (int repeat = 0; repeat < 30; ++repeat) {
    on_ranks({3}, [](World& world) {
      const ShardTensor x =
          scatter_tensor(arange({3, 50000}), 0, DeviceMesh(world, {3}), {Shard(0)});
      EXPECT_EQ(x.local().to_vector<float>().back(),
                static_cast<float>(50000 * world.rank() + 49999));
    });
  }
  CHECK(descriptors() == before);
}

TEST_CASE("the default options' backend can be copied, printed and parsed") {
  const MeshOptions defaults;
  const Backend copied = defaults.backend;
  CHECK(parse_backend(to_string(copied)) == kAutoBackend);
  const World world = World::alone();
  const DeviceMesh mesh(world, {1}, {.backend = copied});
  CHECK(mesh.backend() != kAutoBackend);
  CHECK(mesh == DeviceMesh(world, {1}, {.backend = mesh.backend()}));
}

TEST_CASE("the backend decides, and one that cannot run says so") {
  on_ranks({2}, [](World& world) {
    EXPECT(DeviceMesh(world, {2}).device().is_cpu());
    if (has_backend(Backend::kGloo)) {
      EXPECT_EQ(DeviceMesh(world, {2}).backend(), Backend::kGloo);
      EXPECT_ERROR(DeviceMesh(world, {2}, {.backend = Backend::kMpi}), "mpirun", "threads");
    } else {
      EXPECT_EQ(DeviceMesh(world, {2}).backend(), Backend::kMpi);
      EXPECT_ERROR(DeviceMesh(world, {2}, {.backend = Backend::kGloo}), "SHARDTENSOR_GLOO");
      EXPECT_ERROR(DeviceMesh(world, {2}, {.network_interface = "lo"}), "SHARDTENSOR_GLOO");
      EXPECT_ERROR(World::from_directory("unused", world.rank(), 2), "SHARDTENSOR_GLOO");
    }
    if (gpu_count() > 0) return;
    EXPECT_ERROR(DeviceMesh(world, {1}, {.backend = Backend::kNccl}), "DeviceMesh",
                 "cannot use cuda:0");
  });
  CHECK(DeviceMesh(World::alone(), {1}, {.backend = Backend::kMpi}).device().is_cpu());
  CHECK(internal::listening_address("test", /*is_one_host=*/true) == "127.0.0.1");
}

}  // namespace
}  // namespace shardtensor::test
