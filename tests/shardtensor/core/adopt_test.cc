#include <array>
#include <vector>

#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

constexpr int64_t kRows = 7;
constexpr int64_t kColumns = 5;
constexpr double kMine = -1;  // The host has this in all memory but its owned cells.

double value_at(int64_t row, int64_t column) { return static_cast<double>(100 * row + column); }

// Returns a host's own cuts, with the ranks in reverse column-major order.
Box host_box(const World& world) {
  const int columns = world.size() % 2 == 0 ? 2 : 1;
  const int rows = world.size() / columns;
  const int place = world.size() - 1 - world.rank();
  const auto cut = [](int64_t extent, int index, int parts) {
    return extent * index * index / (parts * parts);
  };
  const Shape low = {cut(kRows, place % rows, rows), cut(kColumns, place / rows, columns)};
  return {low,
          {cut(kRows, place % rows + 1, rows) - low[0],
           cut(kColumns, place / rows + 1, columns) - low[1]}};
}

enum class Order : uint8_t { kRowMajor, kColumnMajor, kInterleaved };

// The array has 2 ghost cells before and 1 after along the rows, and 1 on both sides along the
// columns.
struct HostArray {
  HostArray(const Box& own, Order order) : box(own), padded({own.shape[0] + 3, own.shape[1] + 2}) {
    // The third order is one of three fields in records, with a leading dimension to spare.
    strides = std::array<Shape, 3>{
        {{padded[1], 1}, {1, padded[0]}, {3, 3 * (padded[0] + 1)}}}[static_cast<int>(order)];
    memory.assign(3 * (padded[0] + 1) * padded[1], kMine);
    for_each_cell([&](int64_t row, int64_t column, double& cell) {
      if (owns(row, column)) cell = value_at(row, column);
    });
  }

  bool owns(int64_t row, int64_t column) const {
    return !internal::intersect(box, {{row, column}, {1, 1}}).empty();
  }
  void for_each_cell(const std::function<void(int64_t row, int64_t column, double&)>& fn) {
    for (int64_t i = 0; i < padded[0]; ++i) {
      for (int64_t j = 0; j < padded[1]; ++j) {
        fn(box.offset[0] + i - 2, box.offset[1] + j - 1, memory[i * strides[0] + j * strides[1]]);
      }
    }
  }
  ShardTensor adopt(const ShardSpec& spec, PerDimension<Edge> boundary) {
    return from_local_with_halo(borrow(memory.data(), padded, strides), spec,
                                {.width = {{2, 1}, 1}, .boundary = std::move(boundary)});
  }

  Box box;
  Shape padded;
  Shape strides;
  std::vector<double> memory;
};

TEST_CASE("a host's array, of any order, gets its ghost cells filled in place", "[ranks]") {
  on_any_ranks([](World& world) {
    const ShardSpec spec = ShardSpec::from_boxes(world, host_box(world), on_backend());
    EXPECT_EQ(spec.shape(), {kRows, kColumns});
    EXPECT_EQ(spec.local_box(), host_box(world));
    for (const Order order : {Order::kRowMajor, Order::kColumnMajor, Order::kInterleaved}) {
      HostArray host(host_box(world), order);
      HostArray expected = host;
      const int64_t pooled = memory_stats().bytes_in_use;
      const ShardTensor u = host.adopt(spec, {Periodic(), {Keep(), Constant(9)}});
      EXPECT(!are_ranks_processes() || memory_stats().bytes_in_use == pooled);
      EXPECT(u.local_with_halo().data<double>() == host.memory.data());
      EXPECT_EQ(host.memory, expected.memory);

      exchange_halo(u);
      expected.for_each_cell([](int64_t row, int64_t column, double& cell) {
        if (column >= 0) cell = column == kColumns ? 9 : value_at((row + kRows) % kRows, column);
      });
      EXPECT_EQ(host.memory, expected.memory);

      const ShardTensor out = empty(spec);
      stencil<double>(out, u, [](At<double> at) { return at(-2, 0) + 1000 * at(0, -1); });
      const std::vector<double> got = out.full_tensor().to_vector<double>();
      for (int64_t i = 0; i < kRows * kColumns; ++i) {
        const int64_t row = i / kColumns;
        const int64_t column = i % kColumns;
        EXPECT_EQ(got[i], value_at((row + kRows - 2) % kRows, column) +
                              1000 * (column == 0 ? kMine : value_at(row, column - 1)));
      }
      HostArray other(host.box, order);
      const ShardTensor in_place = other.adopt(spec, {});
      stencil<double>(in_place, u, [](At<double> at) { return at(-2, 0) + 1000 * at(0, -1); });
      EXPECT_EQ(in_place.full_tensor().to_vector<double>(), got);
    }
  });
}

TEST_CASE("by default, the cells beyond the ends stay the host's", "[ranks]") {
  on_any_ranks([](World& world) {
    HostArray host(host_box(world), Order::kColumnMajor);
    const ShardTensor u = host.adopt(ShardSpec::from_boxes(world, host.box, on_backend()), {});
    const auto expect_ghosts = [&](const std::function<double(int64_t, int64_t)>& inside) {
      host.for_each_cell([&](int64_t row, int64_t column, const double& cell) {
        const bool is_beyond = row < 0 || row >= kRows || column < 0 || column >= kColumns;
        if (!host.owns(row, column)) EXPECT_EQ(cell, is_beyond ? kMine : inside(row, column));
      });
    };
    exchange_halo(u);
    expect_ghosts(value_at);
    const ShardTensor twin = empty_like(u);
    twin.local().copy_from(u.local());
    exchange_halo(twin);
    EXPECT_EQ(twin.local_with_halo().to_vector<double>(), u.local_with_halo().to_vector<double>());
    accumulate_halo(u);
    expect_ghosts([](int64_t /*row*/, int64_t /*column*/) { return 0; });
  });
}

TEST_CASE("with_halo starts kept cells at 0, and a stencil will not lose them", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = full(ShardSpec(mesh, {2}, {Shard(0)}), 5.0);
    const ShardTensor u = with_halo(x, {.width = {1}, .boundary = {Keep()}});
    EXPECT_EQ(u.local_with_halo().to_vector<double>(),
              world.rank() == 0 ? std::vector<double>{0, 5, 5} : std::vector<double>{5, 5, 0});
    EXPECT_ERROR(
        stencil<double>(x.redistribute({Replicate()}), u, [](At<double> at) { return at(1); }),
        "Keep()", "that spec");
  });
}

TEST_CASE("a rank without a box is outside the mesh, and can be sent the field", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const bool has_part = world.rank() != 1;
    const ShardSpec spec = ShardSpec::from_boxes(
        world, has_part ? Box{{world.rank() == 0 ? 1 : 0}, {1}} : Box(), on_backend());
    EXPECT_EQ(spec.mesh().ranks(), {2, 0});
    std::array<int, 3> cells = {-1, world.rank(), -1};
    const ShardTensor u = from_local_with_halo(borrow(cells.data(), {3}), spec, {.width = {1}});
    exchange_halo(u);
    const Tensor whole = u.gather(1);
    if (!has_part) EXPECT_EQ(whole.to_vector<int>(), {2, 0});
  });
}

TEST_CASE("bad boxes and arrays throw on every rank, and all still works", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const int rank = world.rank();
    EXPECT_ERROR(ShardSpec::from_boxes(world, {{3 * rank}, {4}}), "from_boxes", "rank 1 has [3:7]");
    const ShardSpec spec = ShardSpec::from_boxes(world, {{4 * rank}, {4}}, on_backend());
    EXPECT_ERROR(from_local_with_halo(arange({4}), spec, {.width = {1}}), "[6]", "ghost cells");
    EXPECT_ERROR(from_local_with_halo(arange({6}), spec, {.width = {1, 1}}), "from_local_with_halo",
                 "2 widths");
    EXPECT_ERROR(
        from_local_with_halo(arange({6}), ShardSpec(spec.mesh(), {4}, {Partial()}), {.width = {1}}),
        "Partial");
    EXPECT_EQ(sum(from_local_with_halo(arange({6}), spec, {.width = {1}})).item<int>(),
              10 * world.size());
  });
}

TEST_CASE("column-major strides are Fortran's") {
  CHECK(column_major_strides({2, 3, 4}) == Shape{1, 2, 6});
  EXPECT_ERROR(column_major_strides({2, -3}), "column_major_strides");
}

}  // namespace
}  // namespace shardtensor::test
