// Replicas have to get the same bits from a reduction, whichever algorithm their ranks run.

#include <cmath>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/mesh/mesh_state.h"
#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

// Returns terms whose sum depends on the order, and that differ only along the `Partial` axes.
ShardTensor uneven_terms(const ShardSpec& spec) {
  int64_t term = 0;
  for (int axis = 0; axis < spec.mesh().shape().size(); ++axis) {
    if (spec.placements()[axis].is_partial())
      term = term * spec.mesh().shape()[axis] + spec.mesh().coordinate()[axis];
  }
  std::vector<float> values(spec.local_box().shape.numel());
  for (int64_t at = 0; at < std::ssize(values); ++at)
    values[at] = static_cast<float>(std::sin(7 * term + at) * std::pow(3, term % 5));
  return from_local(from_vector(values, spec.local_box().shape), spec);
}

// The ranks of each row of the mesh `grid` have to hold the same shard.
void expect_same_in_rows(const DeviceMesh& grid, const ShardTensor& x) {
  const std::vector<float> values = x.local().to_vector<float>();
  const uint64_t own = internal::Hash().add_all(std::as_bytes(std::span(values))).value();
  const std::vector<uint64_t> all = internal::gather_values(*grid.state().members, "test", own);
  const int64_t columns = grid.shape()[1];
  EXPECT_EQ(own, all[grid.world().rank() / columns * columns]);
}

TEST_CASE("replicas along another axis get the same bits from sums and gradients", "[ranks]") {
  on_ranks({6, 10, 12}, [](World& world) {
    const DeviceMesh grid(world, {-1, 2}, {.names = {"y", "x"}, .backend = backend()});
    for (const int64_t length : {4000, 120000}) {
      const auto spec = [&](Placement down, Placement across) {
        return ShardSpec(grid, {length}, {down, across});
      };
      for (const Placement across : {Replicate(), Partial()}) {
        for (const Placement down : {Replicate(), Shard(0)}) {
          set_context(to_string(spec(down, across)));
          const ShardTensor terms = uneven_terms(spec(Partial(), across));
          expect_same_in_rows(grid, terms.redistribute({down, Replicate()}));

          const ShardTensor leaf =
              zeros(spec(down, Replicate()), DType::kFloat32).set_requires_grad();
          leaf.redistribute({Replicate(), Replicate()}).backward(terms);
          expect_same_in_rows(grid, leaf.grad());
        }
      }
      // The sharded leaf would give the columns buckets of different lengths, if the two shared
      // one.
      const ShardTensor leaf =
          zeros(spec(Replicate(), Replicate()), DType::kFloat32).set_requires_grad();
      const ShardTensor sharded =
          zeros(ShardSpec(grid, {3, 500}, {Replicate(), Shard(0)}), DType::kFloat32)
              .set_requires_grad();
      const ShardTensor scales = from_function<float>(
          ShardSpec(grid, {world.size() / 2, length}, {Shard(0), Replicate()}),
          [](const Shape& i) { return static_cast<float>(std::sin(7 * i[0] + i[1])); });
      const ShardTensor rows =
          full(ShardSpec(grid, {world.size(), 3, 500}, {Shard(0), Shard(1)}), 1.0F);
      (sum(leaf * scales) + sum(sharded * rows)).backward();
      expect_same_in_rows(grid, leaf.grad());

      const ShardTensor line = uneven_terms(ShardSpec(grid["y"], {length}, {Partial()}));
      expect_same_in_rows(grid, line.redistribute({Replicate()}));
    }
  });
}

TEST_CASE("replicas of a large solve get the same bits", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh row(world, {1, 3}, on_backend());
    const ShardTensor a = from_function<float>(
        ShardSpec(row, {403, 403}, {Replicate(), Replicate()}), [](const Shape& i) {
          return static_cast<float>(std::sin(i[0] * i[0] + 3 * i[0] * i[1] + i[1]));
        });
    expect_same_in_rows(row, solve(a, transpose(a, 0, 1)));
  });
}

}  // namespace
}  // namespace shardtensor::test
