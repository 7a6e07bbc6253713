// Complex arithmetic becomes machine code under `compile`, and keeps the bits that it has outside.

#include <complex>

#include "tests/shardtensor/compile/comparison.h"

namespace shardtensor::test {
namespace {

TEST_CASE("arithmetic on a spectrum keeps its bits, for rows of any length", "[ranks][fusion]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      for (const int64_t columns : {1, 7, 33, 40, 129, 130, 131, 132, 133, 134, 135}) {
        const auto field = [&](const Shape& shape, uint64_t seed) {
          return uniform(ShardSpec(mesh, shape, {Shard(0)}),
                         {.low = -1, .dtype = dtype, .generator = Generator(seed)});
        };
        const Shape shape = {4, 5, columns};
        const ShardTensor r = field(shape, 1);
        // A few elements are infinite, or zeros of either sign.
        const ShardTensor a = complex(where(r > 0.95, HUGE_VAL, r), field(shape, 2));
        const ShardTensor b = complex(field(shape, 3), where(r < -0.8, 0 * field(shape, 4), r));
        const ShardTensor kx = field({4, 1, 1}, 5);
        const ShardTensor kz = field({1, 1, columns}, 6).redistribute({Replicate()});
        const auto step = [&](const ShardTensor& state) {
          const ShardTensor curl = std::complex(0.0, 1.0) * (kx * a - b * kz);
          state += (r > 0) * conj(a * b) - 0.5 * state;
          return std::vector{curl, where(r > 0, -curl, complex(imag(b), real(a) * r)), state};
        };
        const std::vector<ShardTensor> expected = step(clone(b));
        const ShardTensor state = clone(b);
        const FusionReport report;
        const std::vector<ShardTensor> results = compile(step)(state);
        set_context(to_string(a) + "\n" + to_string(report));
        EXPECT_EQ(report.unfused(), 0);
        for (size_t i = 0; i < results.size(); ++i)
          EXPECT_EQ(first_difference(TensorRecord(results[i]), TensorRecord(expected[i]), 0), "");
      }
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
