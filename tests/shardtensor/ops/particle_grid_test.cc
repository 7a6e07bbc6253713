#include <algorithm>
#include <cmath>

#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// Returns the height at `x` of the hat function of one node, summed over its periodic images.
Real hat_of_node(const Real& x, int64_t node, int64_t extent, const GridGeometry& geometry,
                 int dim) {
  Real height = 0;
  const int images = geometry.periodic[dim] ? 8 : 0;
  for (int image = -images; image <= images; ++image) {
    const double center =
        geometry.origin[dim] + static_cast<double>(node + image * extent) * geometry.spacing[dim];
    if (std::abs(x.value - center) >= geometry.spacing[dim]) continue;
    height += 1 - (x.value < center ? center - x : x - center) / geometry.spacing[dim];
  }
  return height;
}

// Calls `fn(value, node, weight)` with the indices of each pair that a transfer connects.
void for_each_hat(const Array& positions, const Shape& grid, const GridGeometry& geometry,
                  const std::function<void(const Index&, const Index&, const Real&)>& fn) {
  const int dims = static_cast<int>(positions.shape[1]);
  for (int64_t point = 0; point < positions.shape[0]; ++point) {
    std::vector<std::vector<Real>> hats(dims);
    for (int dim = 0; dim < dims; ++dim) {
      for (int64_t node = 0; node < grid[dim]; ++node)
        hats[dim].push_back(hat_of_node(positions[{point, dim}], node, grid[dim], geometry, dim));
    }
    for_each_index(grid, [&](const Index& node) {
      Real weight = 1;
      for (int dim = 0; dim < dims; ++dim) weight = weight * hats[dim][node[dim]];
      if (weight.value == 0) return;
      Index value(node.begin() + dims - 1, node.end());
      value[0] = point;
      fn(value, node, weight);
    });
  }
}

// The positions are within 1 of 0, and never on a node.
void try_random_transfer(Sweep& sweep) {
  Random& random = sweep.random;
  const int dims = random.between(1, 3);
  GridGeometry geometry;
  Shape grid;
  for (int dim = 0; dim < dims; ++dim) {
    const bool is_periodic = random.chance(50);
    grid.push_back(random.between(is_periodic ? 1 : 2, dims == 3 ? 5 : 9));
    geometry.periodic.push_back(is_periodic);
    geometry.origin.push_back(is_periodic ? 0.1234567 : -1.0003137);
    geometry.spacing.push_back(is_periodic ? 0.3712345
                                           : 2.0011731 / static_cast<double>(grid[dim] - 1));
  }
  Shape values = {random.pick<int>({0, 1, 7, 30, 30})};
  const Shape positions = {values[0], dims};
  for (const int64_t extent : random.pick<Shape>({{}, {}, {1}, {3}, {2, 2}, {0}})) {
    grid.push_back(extent);
    values.push_back(extent);
  }
  const bool deposits = random.chance(50);
  const ShardSpec spec = sweep.spec(grid);
  const auto ours = [&](const Tensors& in) {
    if (!deposits) return interpolate_at(in[0], in[1], geometry);
    ShardTensor sums = deposit(spec, in[1], in[0], geometry);
    EXPECT_EQ(sums.spec(), spec);
    return sums;
  };
  const auto plain = [&](const Arrays& in) {
    Array out(deposits ? grid : values);
    for_each_hat(in[1], grid, geometry, [&](const Index& value, const Index& node, const Real& w) {
      out[deposits ? node : value] += w * in[0][deposits ? value : node];
    });
    return out;
  };
  sweep.expect_match({ours, plain}, {deposits ? values : grid, positions});
}

TEST_CASE("interpolation, deposits and their gradients match sums of hat functions",
          "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 21);
    sweep.repeat(30, [&] { try_random_transfer(sweep); });
  });
}

TEST_CASE("points on their owners exchange one layer, and cuts do not change their values",
          "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const ShardSpec spec(mesh, {12, 10, 6}, {Shard(1), Shard(0)});
    const GridGeometry geometry = {.origin = {0.05}, .spacing = {0.1}, .periodic = {true}};
    const ShardTensor scattered = 3 * normal(ShardSpec(mesh, {20000, 3}, {Shard(0), Shard(0)}));
    const ShardTensor grid = normal(spec);
    const ShardTensor whole = grid.redistribute({Replicate(), Replicate()});
    EXPECT_EQ(values_in(interpolate_at(grid, scattered, geometry)),
              values_in(interpolate_at(whole, scattered, geometry)));

    // The owner may be that of the node before a point, or that of the cell around the nearest.
    const int64_t layer_bytes = (8 * 7 - 6 * 5) * 6 * 8;
    for (const double origin : {0.05, 0.0}) {
      const ShardTensor owners = owner_ranks(spec, scattered, {{origin}, {0.1}, {true}});
      const ShardTensor points = migrate({scattered}, owners)[0];
      ShardTensor values;
      ShardTensor counts;
      EXPECT_EQ(received_in(world, [&] { values = interpolate_at(grid, points, geometry); }),
                layer_bytes);
      EXPECT_EQ(received_in(world, [&] { counts = deposit(spec, points, 1, geometry); }),
                layer_bytes);
      EXPECT_EQ(values.local().shape()[0], points.local().shape()[0]);
      EXPECT(std::abs(sum(counts).item<double>() - 20000) < 1e-8);
      EXPECT(std::abs((dot(counts, grid) - sum(values)).item<double>()) < 1e-9);
    }
  });
}

TEST_CASE("grid transfers take any dtype, halos, views and the ends of the grid",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor squares = along(mesh, {0, 1, 4, 9}, DType::kInt32);
    const ShardTensor points = unsqueeze(along(mesh, {0, 3, 1.5, 2.25}), 1);
    const Values expected = {0, 9, 2.5, 5.25};
    EXPECT_EQ(values_in(interpolate_at(squares, points)), expected);
    for (const DType dtype : {DType::kFloat16, DType::kFloat64, DType::kComplex64}) {
      const ShardTensor field = with_halo(astype(squares, dtype), {.width = {2}});
      EXPECT_EQ(interpolate_at(field, points).dtype(), dtype);
      EXPECT_EQ(values_in(interpolate_at(field, points)), expected);
    }
    EXPECT_EQ(
        values_in(select(interpolate_at(transpose(stack({-squares, squares})), points), 1, 1)),
        expected);
    const ShardTensor charges = deposit(squares.spec(), points, std::complex(0.0, 2.0));
    EXPECT_EQ(charges.dtype(), DType::kComplex64);
    EXPECT_EQ(values_in(imag(charges)), {2, 1, 2.5, 2.5});

    // In float32, 0.3 is a little beyond the last node.
    const ShardTensor end = unsqueeze(along(mesh, {0.3}), 1);
    EXPECT_EQ(values_in(interpolate_at(squares, end, {.spacing = {0.1}})), {9});
    EXPECT_EQ(values_in(interpolate_at(slice(squares, 0, 2, 3), end, {.origin = {0.3}})), {4});
    const ShardTensor far = unsqueeze(along(mesh, {-1e-30, 1e30, -4001, 4}), 1);
    EXPECT_EQ(values_in(interpolate_at(squares, far, {.periodic = {true}})), {0, 0, 9, 0});

    const auto step = [&](const ShardTensor& field, const ShardTensor& x) {
      return 2 * deposit(field.spec(), 3 - x, interpolate_at(field + 1, x / 2) - 1);
    };
    const ShardTensor field = astype(squares, DType::kFloat32);
    EXPECT_EQ(values_in(compile(step)(field, points)), values_in(step(field, points)));
  });
}

TEST_CASE("a point that is not on the grid fails on all ranks", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor grid = zeros(ShardSpec(mesh, {4, 3}, {Shard(0)}));
    const ShardSpec& spec = grid.spec();
    const auto ending_in = [&](double last) {
      return sharded({0, 0, 1, 1, 3, last}, ShardSpec(mesh, {3, 2}, {Shard(0)}));
    };
    EXPECT_ERROR(interpolate_at(grid, ending_in(2.5)), "interpolate_at:", "point 2",
                 "2.5 along dimension 1", "from 0 to 2");
    EXPECT_ERROR(interpolate_at(grid.redistribute({Replicate()}), ending_in(-0.25)), "-0.25");
    EXPECT_ERROR(deposit(spec, ending_in(NAN), 1, {.periodic = {true}}), "deposit:", "nan");
    EXPECT_ERROR(owner_ranks(spec, ending_in(HUGE_VAL), {.periodic = {true}}), "point 2", "inf");
    const ShardTensor points = ending_in(2);
    EXPECT_ERROR(deposit(spec, points, points), "weights", "[3]");
    EXPECT_ERROR(deposit(spec, points, 1, {.spacing = {1, 0}}), "dimension 1", "spacing 0");
    EXPECT_ERROR(deposit(spec, points, 1, {.origin = {0, 0, 0}}), "origin has 3 entries");
    EXPECT_ERROR(interpolate_at(select(grid, 1, 0), points), "shape [4]", "2 coordinates");
    EXPECT_ERROR(interpolate_at(slice(grid, 1, 0, 0), points), "shape [4, 0]");
    EXPECT_ERROR(interpolate_at(grid, select(points, 1, 0)), "[count, coordinates]");
    EXPECT_EQ(values_in(owner_ranks(spec, points)), {0, 0, 1});
  });
}

}  // namespace
}  // namespace shardtensor::test
