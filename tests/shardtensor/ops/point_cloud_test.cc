#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

ShardTensor from_values(const Values& values, const ShardSpec& spec) {
  return from_function<double>(spec, [&](const Shape& i) {
    return values[position_of(Index(i.begin(), i.end()), spec.shape())];
  });
}

// The coordinates are whole numbers, so that many distances tie.
Values lattice_points(Random& random, int64_t count, int most) {
  Values values(count);
  for (double& value : values) value = random.between(0, most);
  return values;
}

// Returns the distances and indices of all points, sorted.
std::vector<std::pair<double, double>> ranking(const Values& points, const double* query,
                                               const Values& box) {
  const int64_t dims = std::ssize(box);
  std::vector<std::pair<double, double>> all;
  for (int64_t point = 0; point < std::ssize(points) / dims; ++point) {
    double squared = 0;
    for (int64_t d = 0; d < dims; ++d) {
      const double gap = points[point * dims + d] - query[d];
      squared += std::pow(box[d] > 0 ? std::remainder(gap, box[d]) : gap, 2);
    }
    all.emplace_back(std::sqrt(squared), point);
  }
  std::ranges::sort(all);
  return all;
}

void try_random_search(Sweep& sweep) {
  Random& random = sweep.random;
  const int64_t dims = random.between(1, 4);
  const int count = random.pick<int>({1, 5, 40, 300});
  const int asked = random.pick<int>({0, 3, 25, 100});
  const int extent = random.pick<int>({2, 9});
  Values points = lattice_points(random, count * dims, extent);
  // Sorting the points keeps the ranks' bounding boxes apart.
  if (random.chance(50)) std::ranges::sort(points);
  Values queries = lattice_points(random, asked * dims, extent + 4);
  for (double& coordinate : queries) coordinate -= 2;
  const int64_t k = random.between(1, std::min(count, 12));
  const double radius = random.pick<double>({0, 1, std::sqrt(3), 2.5, 5, HUGE_VAL});
  const std::optional<int64_t> most = random.chance(50) ? std::optional(k) : std::nullopt;
  Values box(dims);
  if (random.chance(50))
    std::ranges::generate(box, [&] { return random.pick<double>({0, 1, 4, 9.5, 12}); });

  std::array<Values, 5> expected;
  for (int64_t query = 0; query < asked; ++query) {
    const auto all = ranking(points, &queries[query * dims], box);
    for (int64_t place = 0; place < count; ++place) {
      const auto [distance, index] = all[place];
      if (place < k) expected[0].push_back(distance <= radius ? index : -1);
      if (place < k) expected[1].push_back(distance <= radius ? distance : HUGE_VAL);
      if (distance > radius || place >= most.value_or(count)) continue;
      expected[2].push_back(static_cast<double>(query));
      expected[3].push_back(index);
      expected[4].push_back(distance);
    }
  }
  const ShardTensor among = from_values(points, sweep.spec({count, dims}));
  const ShardTensor from = from_values(queries, sweep.spec({asked, dims}));
  set_context(to_string(among) + "\n" + to_string(from));
  const Neighbors nearest = knn(among, from, k, {radius, box});
  const NeighborPairs pairs = radius_search(among, from, radius, {most, box});
  EXPECT(nearest.indices.shape() == Shape{asked, k} &&
         pairs.point_indices.shape() == Shape{expected[3].size()});
  const std::array results = {nearest.indices, nearest.distances, pairs.query_indices,
                              pairs.point_indices, pairs.distances};
  for (size_t result = 0; result < results.size() && sweep.mesh().is_member(); ++result)
    EXPECT_EQ(values_in(results[result]), expected[result]);
}

void try_distance_gradients(Sweep& sweep) {
  const bool is_knn = sweep.random.chance(50);
  const auto plain = [=](const Arrays& in) {
    std::vector<Real> kept;
    for (int64_t query = 0; query < 5; ++query) {
      std::vector<Real> distances;
      for (int64_t point = 0; point < 9; ++point) {
        Real squared = 0;
        for (int64_t d = 0; d < 2; ++d)
          squared +=
              (in[0][{point, d}] - in[1][{query, d}]) * (in[0][{point, d}] - in[1][{query, d}]);
        distances.push_back(sqrt(squared));
      }
      std::ranges::stable_sort(distances, {}, &Real::value);
      for (int place = 0; place < 9 && (is_knn ? place < 3 : distances[place].value <= 2); ++place)
        kept.push_back(distances[place]);
    }
    Array y(is_knn ? Shape{5, 3} : Shape{kept.size()});
    y.values = kept;
    return y;
  };
  const auto ours = [=](const Tensors& in) {
    return is_knn ? knn(in[0], in[1], 3).distances : radius_search(in[0], in[1], 2).distances;
  };
  sweep.expect_match({ours, plain, /*is_coarse=*/true}, {{9, 2}, {5, 2}});
}

TEST_CASE("neighbour searches and their gradients match brute force", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 11);
    sweep.repeat(30, [&] {
      sweep.random.chance(75) ? try_random_search(sweep) : try_distance_gradients(sweep);
    });
  });
}

TEST_CASE("a search in several rounds finds the neighbours on a line", "[ranks]") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const int64_t count = 180000;
    const ShardTensor points = shardtensor::arange(ShardSpec(mesh, {1001, 1}, {Shard(0)}));
    const ShardSpec lopsided(mesh, {count, 1}, {Shard(0)}, {{3, count - 3, 0, 0, 0, 0}, {}});
    const ShardTensor below = shardtensor::arange(lopsided) % 1000;
    EXPECT(all(knn(points, below + 0.5, 1).indices == below).item<bool>());
  });
}

TEST_CASE("among many points that coincide, the first are the nearest") {
  const ShardTensor points =
      zeros(ShardSpec(DeviceMesh(World::alone(), {1}), {50000, 3}, {Shard(0)}));
  CHECK(values_in(max(knn(points, points, 3).indices, 0)) == Values{0, 1, 2});
}

TEST_CASE("queries skip the ranks whose bounding box cannot matter", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    const ShardTensor points = shardtensor::arange(ShardSpec(mesh, {40, 1}, {Shard(0)}));
    // At each cut, one query goes each way and brings one neighbour back, of 16 bytes each.
    const int64_t expected = world.rank() % 3 == 0 ? 32 : 64;
    EXPECT_EQ(received_in(world, [&] { knn(points, points, 2); }), expected);
    EXPECT_EQ(received_in(world, [&] { radius_search(points, points, 1.5); }), expected);
    EXPECT_EQ(received_in(world, [&] { radius_search(points, points, 0.5); }), 0);
  });
}

// Returns the most bytes that a rank sends, for each point that it has, in a search of an unsorted
// cloud among itself. It checks the neighbours against those that one rank finds.
double most_sent_per_point(World& world, bool is_clustered) {
  constexpr int64_t kPerRank = 1000;
  const DeviceMesh mesh(world, {-1}, on_backend());
  const ShardSpec spec(mesh, {kPerRank * world.size(), 3}, {Shard(0)});
  ShardTensor points = uniform(spec);
  if (is_clustered) {
    // These are three clusters of very different sizes, and a few points far from them.
    const ShardTensor row = floor_divide(shardtensor::arange(spec), 3);
    points = where(row % 101 == 0, 50 * normal(spec), row % 3 + normal(spec) / pow(10, row % 3));
  }
  const KnnOptions options = {.box = {is_clustered ? 0.0 : 1.0}};
  const int64_t before = world.traffic().bytes_sent;
  const Neighbors found = knn(points, points, 8, options);
  const int64_t sent = world.traffic().bytes_sent - before;
  std::vector<int64_t> lengths(world.size());
  lengths[0] = spec.shape()[0];
  const ShardTensor gathered =
      points.redistribute(ShardSpec(mesh, spec.shape(), {Shard(0)}, {lengths, {}}));
  EXPECT(all(knn(gathered, gathered, 8, options).indices == found.indices).item<bool>());
  return max(from_local(from_vector({sent}, {1}).to(mesh.device()), mesh, {Shard(0)}))
             .item<double>() /
         kPerRank;
}

TEST_CASE("what a rank sends in a search of unsorted points is bounded as ranks are added",
          "[ranks]") {
  on_ranks({2, 3, 16}, [](World& world) {
    // A point and a query take 32 bytes each, and 8 neighbours 128. Of those, a rank keeps its own
    // share. The factor allows for uneven regions, and for queries near their borders.
    const double once_each = 192.0 * (world.size() - 1) / world.size();
    for (const bool is_clustered : {false, true}) {
      const double sent = most_sent_per_point(world, is_clustered);
      set_context(std::to_string(sent) + " bytes for each point");
      EXPECT(sent < 1.75 * once_each);
    }
  });
}

TEST_CASE("a few queries leave unsorted points where they are", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor points = uniform(ShardSpec(mesh, {3000, 3}, {Shard(0)}));
    const ShardTensor queries = uniform(ShardSpec(mesh, {3, 3}, {Shard(0)}));
    EXPECT(received_in(world, [&] { knn(points, queries, 1); }) <= 2 * (32 + 16));
  });
}

void try_random_migration(Sweep& sweep) {
  Random& random = sweep.random;
  const DeviceMesh& mesh = sweep.mesh();
  const int64_t count = random.pick<int>({0, 2, 30});
  const std::vector<int> ranks = mesh.ranks();
  const Values pieces = lattice_points(random, count, static_cast<int>(ranks.size()) - 1);
  Values destinations;
  for (const double piece : pieces) destinations.push_back(ranks[static_cast<size_t>(piece)]);
  Values order(count);
  std::iota(order.begin(), order.end(), 0);
  const ShardTensor id = astype(from_values(order, sweep.spec({count})), DType::kInt16);
  const ShardTensor pairs = from_function<double>(sweep.spec({count, 2}), [](const Shape& i) {
                              return 2 * i[0] + i[1];
                            }).set_requires_grad();
  std::ranges::stable_sort(order, {}, [&](double row) { return pieces[static_cast<size_t>(row)]; });

  const Tensors moved =
      migrate({id, pairs}, astype(from_values(destinations, sweep.spec({count})), DType::kUInt8));
  for (const int rank : ranks)
    EXPECT_EQ(moved[1].spec().box(rank).shape, {std::ranges::count(destinations, rank), 2});
  EXPECT(moved[0].dtype() == DType::kInt16 && !moved[0].requires_grad());
  (sum(moved[1] * moved[1]) / 2).backward();

  const Tensors even = rebalance(moved);
  EXPECT_EQ(even[0].spec(), ShardSpec(mesh, {count}, moved[0].placements(), Cuts::balanced()));
  const Tensors weighed = rebalance(moved, moved[0] % 7);
  if (!mesh.is_member()) return;
  for (const Tensors& fields : {moved, even, weighed}) {
    EXPECT_EQ(values_in(fields[0]), order);
    EXPECT(all(select(fields[1], 1, 1) == 2 * fields[0] + 1).item<bool>());
  }
  EXPECT_EQ(values_in(pairs.grad()), values_in(pairs));
  const Values own = (weighed[0] % 7).local().astype(DType::kFloat64).to_vector<double>();
  const double fair = sum(id % 7).item<double>() / static_cast<double>(ranks.size());
  EXPECT(std::abs(std::reduce(own.begin(), own.end()) - fair) <= 6);
}

TEST_CASE("rows migrate to the ranks named, and rebalance in order", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 12);
    sweep.repeat(20, [&] { try_random_migration(sweep); });
  });
}

TEST_CASE("only the rows that change rank travel, and changing counts add no plans",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor id = shardtensor::arange(ShardSpec(mesh, {30}, {Shard(0)}));
    const Tensors fields = {id, astype(id, DType::kFloat32)};
    EXPECT_EQ(received_in(world, [&] { migrate(fields, floor_divide(id + 2, 10) % 3); }), 2 * 12);
    world.agree([] {});
    const int64_t misses = plan_cache_stats().misses;
    for (int64_t count = 5; count < 15; ++count) {
      const ShardTensor cloud = uniform(ShardSpec(mesh, {count, 3}, {Shard(0)}));
      const ShardTensor nearest = select(knn(cloud, cloud, 2).indices, 1, 1);

      rebalance(migrate({cloud}, nearest % 3));
    }
    EXPECT_EQ(plan_cache_stats().misses, misses);
  });
}

TEST_CASE("searches and migrations that make no sense fail on all ranks", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor line = along(mesh, {0, 1, 2, 3, 4});
    const ShardTensor points = unsqueeze(line, 1);
    EXPECT_ERROR(knn(points, points, 6), "knn:", "k is 6", "points, 5");
    EXPECT_ERROR(knn(points, points, 0), "k is 0");
    EXPECT_ERROR(knn(points, line, 1), "[count, coordinates]");
    EXPECT_ERROR(knn(1 / points, points, 1), "rank 0", "point", "inf");
    EXPECT_ERROR(radius_search(points, sqrt(3 - points), 1), "radius_search:", "rank 2", "query",
                 "nan");
    EXPECT_ERROR(radius_search(points, points, -1), "radius is -1");
    EXPECT_ERROR(radius_search(points, points, 1, {.max_points = 0}), "max_points is 0");
    EXPECT_ERROR(knn(points, points, 1, {.box = {-2}}), "side -2");
    EXPECT_ERROR(radius_search(points, points, 1, {.box = {1, 1}}), "box has 2 entries");
    const ShardTensor ranks = astype(line, DType::kInt32);
    EXPECT_ERROR(migrate({points}, ranks), "migrate:", "row 3", "rank 3");
    EXPECT_ERROR(migrate({points}, line), "integer");
    EXPECT_ERROR(migrate({points, slice(line, 0, 1)}, ranks), "first dimension", "[4]");
    EXPECT_ERROR(migrate({}, ranks), "no fields");
    EXPECT_ERROR(rebalance({points}, 3.5 - line), "rebalance:", "rank 2", "-0.5");
    EXPECT_EQ(values_in(rebalance({line}, 0 * line)[0]), {0, 1, 2, 3, 4});
  });
}

}  // namespace
}  // namespace shardtensor::test
