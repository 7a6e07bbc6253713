// Compiled without NDEBUG.

#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

TEST_CASE("debug builds check a stencil's offsets", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardTensor ones =
        full(ShardSpec(DeviceMesh(world, {-1}, on_backend()), {8, 20}, {Shard(0)}), 1.0);
    const ShardTensor u = with_halo(ones, {.width = {{1, 2}, 1}, .corners = false});
    const ShardTensor out = empty_like(u);
    const auto read = [&](int y, int x) {
      stencil<double>(out, u, [=](At<double> at) { return at(y, x); });
    };
    EXPECT_ERROR(read(-2, 0), "stencil", "at(-2, 0)", "ghost width 1", "dimension 0", "at least 2");
    EXPECT_ERROR(read(1, 1), "corner");
    EXPECT_ERROR(stencil<double>(out, u, [](At<double> at) { return at(0); }), "1 offsets",
                 "2 dimensions");
    EXPECT_ERROR(stencil<double>(out, u, ones, [](At<double>, At<double> b) { return b(0, 1); }),
                 "ghost width 0");
    read(2, 0);
    EXPECT_EQ(sum(out).item<int>(), 6 * 20);
  });
}

}  // namespace
}  // namespace shardtensor::test
