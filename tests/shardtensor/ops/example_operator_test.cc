// The operator that docs/development.md shows, against plain loops.

#include "tests/shardtensor/ops/example_operator.h"

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// The values are small integers, so every result is exact.
void check_squared_distance(const ShardSpec& spec_a, const ShardSpec& spec_b) {
  const int64_t rows = spec_a.shape()[0];
  const int64_t columns = spec_a.shape()[1];
  Values a, b, da, db, weights, distances(rows), tangents(rows), grad_a, grad_b, curvature;
  for (int row = 0; row < rows; ++row) {
    weights.push_back(row + 2);
    for (int column = 0; column < columns; ++column) {
      a.push_back(3 * row + column);
      b.push_back(column * column - row);
      da.push_back(row - column);
      db.push_back(row * column + 1);
      const double gap = a.back() - b.back();
      distances[row] += gap * gap;
      tangents[row] += 2 * gap * (da.back() - db.back());
      grad_a.push_back(2 * gap * weights.back());
      grad_b.push_back(-grad_a.back());
      curvature.push_back(2 * weights.back() * da.back());
    }
  }
  const DeviceMesh& mesh = spec_a.mesh();
  const auto placed = [&](const Values& values, const ShardSpec& spec) {
    return sharded(values, ShardSpec(mesh, spec.shape(), {Replicate()})).redistribute(spec);
  };
  const std::vector inputs = {placed(a, spec_a).set_requires_grad(),
                              placed(b, spec_b).set_requires_grad()};
  const TensorFunction fn = [](const std::vector<ShardTensor>& x) {
    return internal::squared_distance(x[0], x[1]);
  };
  EXPECT_EQ(values_in(fn(inputs)), distances);
  EXPECT_EQ(values_in(jvp(fn, inputs, {placed(da, spec_b), placed(db, spec_a)}).tangent), tangents);
  const std::vector<ShardTensor> gradients =
      grad(fn(inputs), inputs, {.create_graph = true, .gradient = along(mesh, weights)});
  EXPECT_EQ(values_in(gradients[0]), grad_a);
  EXPECT_EQ(values_in(gradients[1]), grad_b);
  EXPECT_EQ(values_in(grad(gradients[0], inputs, {.gradient = placed(da, spec_a)})[0]), curvature);
}

TEST_CASE("the manual's new operator has the right values and derivatives", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::vector<Placement> placements = {Shard(0), Shard(1), Replicate(), Partial()};
    // On 3 ranks, these give uneven and empty shards along each dimension.
    for (const Shape& shape : {Shape{5, 2}, Shape{2, 5}}) {
      for (const Placement first : placements) {
        for (const Placement second : placements)
          check_squared_distance(ShardSpec(mesh, shape, {first}), ShardSpec(mesh, shape, {second}));
      }
    }
    const ShardTensor row = along(mesh, {1, 2});
    EXPECT_ERROR(internal::squared_distance(row, row), "squared_distance", "two matrices");
  });
}

}  // namespace
}  // namespace shardtensor::test
