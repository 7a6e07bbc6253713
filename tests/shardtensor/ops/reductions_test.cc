#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

TEST_CASE("reductions ignore empty shards, weigh uneven ones and propagate NaN",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    const auto spread = [&](const std::vector<float>& values) {
      return scatter_tensor(from_vector(values, {std::ssize(values)}), 0, mesh, {Shard(0)});
    };
    EXPECT_EQ(max(spread({-7, -3})).item<float>(), -3);
    EXPECT_EQ(mean(spread({0, 1, 2, 3, 4})).item<float>(), 2);
    for (int where = 0; where < 4; ++where) {
      std::vector<float> values = {0, 1, 2, 3};
      values[where] = NAN;
      EXPECT(std::isnan(max(spread(values)).item<float>()));
      EXPECT(std::isnan(min(spread(values)).item<float>()));
    }
    EXPECT_EQ(sum(spread({})).item<float>(), 0);
    EXPECT(std::isnan(mean(spread({})).item<float>()));
    EXPECT_ERROR(min(spread({})), "min", "[0]", "no elements");
  });
}

TEST_CASE("reductions match plain loops on random layouts", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    Random random(5);
    for (const DType dtype : all_dtypes()) {
      Arrangement side = Arrangement::random_mesh(random, world.size());
      side.place_at_random(random, {random.between(1, 5), random.between(1, 5)}, true);
      std::vector<int64_t> values(side.shape.numel());
      for (int64_t& value : values)
        value = dtype == DType::kBool ? random.between(0, 1) : random.between(2, 10);
      const DeviceMesh mesh = side.mesh(world, backend());
      const ShardTensor x = scatter_tensor(tensor_of(values, side.shape, dtype), 0, mesh,
                                           side.placements, side.lengths);
      set_context(to_string(x));
      const auto total = static_cast<double>(std::reduce(values.begin(), values.end()));
      const std::array results = {sum(x), mean(x), min(x), max(x)};
      EXPECT(results[3].dtype() == dtype && results[0].shape().empty());
      if (!mesh.is_member()) continue;
      const double tolerance = item_size(results[1].dtype()) == 2 ? 0.04 : 1e-6;
      EXPECT_EQ(results[0].item<double>(), total);
      EXPECT(std::abs(results[1].item<double>() - total / static_cast<double>(values.size())) <
             tolerance);
      EXPECT_EQ(results[2].item<int64_t>(), std::ranges::min(values));
      EXPECT_EQ(results[3].item<int64_t>(), std::ranges::max(values));
    }
  });
}

TEST_CASE("sums run in 64 bits, after any Partial is resolved in its own type",
          "[ranks][devices]") {
  on_ranks({1, 2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardSpec spec(mesh, {301, 701}, {Shard(1)});
    EXPECT_EQ(sum(full(spec, 127, DType::kInt8)).local().to_vector<int64_t>(),
              {int64_t{127} * 301 * 701});
    EXPECT_EQ(sum(full(spec, 255, DType::kUInt8)).dtype(), DType::kUInt64);
    EXPECT_EQ(mean(full(spec, 0.1F)).item<float>(), 0.1F);
    EXPECT_EQ(mean(full(spec, 1000, DType::kFloat16)).item<float>(), 1000);
    EXPECT_EQ(mean(full(spec, std::complex<double>(1, -2))).item<std::complex<double>>(), {1, -2});
    const ShardTensor wraps =
        from_local(from_vector<uint8_t>({200}, {1}).to(mesh.device()), mesh, {Partial()});
    EXPECT_EQ(sum(wraps).item<int>(), 200 * world.size() % 256);
  });
}

}  // namespace
}  // namespace shardtensor::test
