#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// The ghost cells are NaN, so a loop that strays into them, or overwrites them, is found out. The
// cells are small whole numbers, whose sums are exact in any order.
void check_operators_with_halo(const DeviceMesh& mesh, const Shape& shape, DType dtype) {
  Values cells(shape.numel());
  for (size_t i = 0; i < cells.size(); ++i) cells[i] = static_cast<double>(i * 7 % 23) - 11;
  const auto each = [&](double (*fn)(double)) {
    Values results = cells;
    std::ranges::transform(results, results.begin(), fn);
    return results;
  };
  const double squares = std::inner_product(cells.begin(), cells.end(), cells.begin(), 0.0);
  const ShardTensor compact = sharded(cells, ShardSpec(mesh, shape, {Shard(0)}), dtype);
  const auto operators = [&] {
    const ShardTensor x =
        with_halo(compact, {.width = std::vector(shape.size(), 1),
                            .boundary = std::vector(shape.size(), Constant(NAN))});
    const auto ghosts =
        std::ranges::count_if(x.local_with_halo().astype(DType::kFloat64).to_vector<double>(),
                              [](double cell) { return std::isnan(cell); });
    EXPECT_EQ(sum(x).item<double>(), std::reduce(cells.begin(), cells.end()));
    EXPECT_EQ(max(x).item<double>(), std::ranges::max(cells));
    EXPECT_EQ(min(x).item<double>(), std::ranges::min(cells));
    EXPECT_EQ(dot(x, x).item<double>(), squares);
    EXPECT(std::abs(norm(x).item<double>() / std::sqrt(squares) - 1) < 1e-6);
    EXPECT_EQ(values_in(sum(x, -1)), values_in(sum(compact, -1)));
    EXPECT_EQ(values_in(sum(x, 0)), values_in(sum(compact, 0)));
    EXPECT_EQ(values_in(where(x < 0, 1 - x, x)), each([](double v) { return v < 0 ? 1 - v : v; }));
    negative(x, x);
    multiply(x, 3, x);
    add(x, compact, x);
    EXPECT_EQ(values_in(x), each([](double v) { return -2 * v; }));
    EXPECT_EQ(sum(isnan(from_local(x.local_with_halo(), mesh, {Replicate()}))).item<int64_t>(),
              ghosts);
  };
  operators();
  compile(operators)();
}

TEST_CASE("operators skip the ghost cells between rows of any length", "[ranks]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      for (const int columns : {3, 8, 15, 16, 17, 31, 32, 47, 61, 100})
        check_operators_with_halo(mesh, {2, 9, columns}, dtype);
      check_operators_with_halo(mesh, {350, 101}, dtype);
    }
    check_operators_with_halo(mesh, {2, 33000}, DType::kFloat64);
  });
}

}  // namespace
}  // namespace shardtensor::test
