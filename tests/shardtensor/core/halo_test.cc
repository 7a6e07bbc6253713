#include <algorithm>
#include <numeric>

#include "tests/support/functions.h"
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace shardtensor::test {
namespace {

// Walks a position back into [0, extent), one bounce or lap at a time.
int64_t fold_in(int64_t position, int64_t extent, Edge::Kind edge) {
  if (edge == Edge::Kind::kReplicate || extent == 1)
    return std::clamp<int64_t>(position, 0, extent - 1);
  while (position < 0 || position >= extent) {
    if (edge == Edge::Kind::kPeriodic) {
      position += position < 0 ? extent : -extent;
    } else {
      position = position < 0 ? -position : 2 * (extent - 1) - position;
    }
  }
  return position;
}

// Describes what a cell of a padded box stands for.
struct Origin {
  int ghost_dims = 0;
  std::optional<int64_t> constant;
  int64_t position = 0;
};

struct HaloTrial {
  HaloTrial(uint64_t seed, int world_size)
      : random(seed), side(Arrangement::random_mesh(random, world_size)) {
    Shape shape;
    for (int dims = random.between(1, 3); dims > 0; --dims) shape.push_back(random.between(1, 7));
    side.place_at_random(random, shape, false);
    const auto edge = [&] {
      return random.pick<Edge>(
          {Periodic(), Reflect(), ReplicateEdge(), Constant(random.between(-9, -1))});
    };
    for (int dim = 0; dim < shape.size(); ++dim) {
      const int widest = random.chance(20) ? 9 : 2;
      const int before = random.between(0, widest);
      options.width.emplace_back(before, random.between(0, widest));
      options.boundary.push_back(random.chance(70) ? Sides<Edge>(edge())
                                                   : Sides<Edge>{edge(), edge()});
    }
    options.corners = random.chance(70);
  }

  void for_each_cell(int index, const std::function<void(const Origin&)>& fn) const {
    const Box owned = side.box_at(index);
    Box padded = owned;
    for (int dim = 0; dim < side.shape.size(); ++dim) {
      padded.offset[dim] -= options.width[dim].before;
      padded.shape[dim] += options.width[dim].before + options.width[dim].after;
    }
    for_each_index(padded, [&](Index at) {
      Origin origin;
      for (int dim = 0; dim < side.shape.size(); ++dim) {
        if (at[dim] < owned.offset[dim] || at[dim] >= owned.offset[dim] + owned.shape[dim])
          ++origin.ghost_dims;
        if (at[dim] >= 0 && at[dim] < side.shape[dim]) continue;
        const Edge edge = at[dim] < 0 ? options.boundary[dim].before : options.boundary[dim].after;
        if (edge.kind == Edge::Kind::kConstant) origin.constant = edge.value.to<int64_t>("test");
        at[dim] = fold_in(at[dim], side.shape[dim], edge.kind);
      }
      origin.position = position_of(at, side.shape);
      fn(origin);
    });
  }

  bool is_left_out(const Origin& origin) const { return !options.corners && origin.ghost_dims > 1; }

  // Returns the padded part of the field whose elements are `scale` times their positions.
  std::vector<double> expected_part(int index, double scale) const {
    std::vector<double> cells;
    for_each_cell(index, [&](const Origin& origin) {
      const double value = origin.constant ? static_cast<double>(*origin.constant)
                                           : scale * static_cast<double>(origin.position);
      cells.push_back(is_left_out(origin) ? 0 : value);
    });
    return cells;
  }

  // Returns what a rank deposits in a cell. Replicas deposit alike.
  double deposit(int index, int64_t cell) const {
    const Shape offset = side.box_at(index).offset;
    return static_cast<double>(1 + (cell + 3 * std::reduce(offset.begin(), offset.end())) % 11);
  }

  std::vector<double> expected_accumulation() const {
    std::vector<double> totals(side.shape.numel());
    for (int index = 0; index < std::ssize(side.ranks); ++index) {
      bool is_replica = false;
      for (int axis = 0; axis < side.grid.size(); ++axis) {
        is_replica |= side.placements[axis].is_replicate() && side.coordinate_at(index)[axis] != 0;
      }
      int64_t cell = 0;
      for_each_cell(index, [&](const Origin& origin) {
        if (!is_replica && !origin.constant && !is_left_out(origin))
          totals[origin.position] += deposit(index, cell);
        ++cell;
      });
    }
    return totals;
  }

  Random random;
  Arrangement side;
  HaloOptions options;
};

std::vector<double> padded_values(const ShardTensor& field) {
  return field.local_with_halo().astype(DType::kFloat64).to_vector<double>();
}

void try_halo(World& world, uint64_t seed) {
  const HaloTrial trial(seed, world.size());
  const Arrangement& side = trial.side;
  const ShardSpec spec = side.spec(side.mesh(world, backend()));
  set_context("seed " + std::to_string(seed) + ": " + to_string(spec));
  const auto position = [&](const Shape& i) {
    return position_of({i.begin(), i.end()}, side.shape);
  };
  const ShardTensor a = with_halo(from_function<double>(spec, position), trial.options);
  const ShardTensor b = with_halo(from_function<int16_t>(spec, position), trial.options);
  const int index = side.index_of(world.rank());
  if (index >= 0) EXPECT_EQ(padded_values(a), trial.expected_part(index, 1));

  functions().triple(a);
  functions().negate(b);
  // Ranks may use different forms of the call in one exchange.
  if (world.rank() % 2 == 0) {
    exchange_halo({a, b});
  } else {
    start_halo_exchange({a, b}).wait();
  }
  if (index < 0) return;
  EXPECT_EQ(padded_values(a), trial.expected_part(index, 3));
  EXPECT_EQ(padded_values(b), trial.expected_part(index, -1));

  const Tensor padded = Tensor::empty(a.local_with_halo().shape(), DType::kFloat64);
  for (int64_t cell = 0; cell < padded.numel(); ++cell)
    padded.data<double>()[cell] = trial.deposit(index, cell);
  a.local_with_halo().copy_from(padded);
  // The second call finds the ghost cells cleared.
  accumulate_halo(a);
  accumulate_halo(a);
  EXPECT_EQ(a.full_tensor().to_vector<double>(), trial.expected_accumulation());
}

TEST_CASE("random halos match a padded single-process array, and its adjoint", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const int trials = backend() == Backend::kNccl ? nccl_trials() : 150;
    for (int trial = 0; trial < trials; ++trial) try_halo(world, world.size() * 1000 + trial);
  });
}

TEST_CASE("edges mean what numpy.pad's wrap, reflect, edge and constant do", "[ranks][devices]") {
  on_ranks({1, 2, 4}, [](World& world) {
    const ShardTensor x =
        scatter_tensor(arange({3}), 0, DeviceMesh(world, {-1}, on_backend()), {Shard(0)});
    const auto check = [&](Edge edge, const std::vector<float>& padded) {
      const auto first = padded.begin() + x.local_box().offset[0];
      EXPECT_EQ(with_halo(x, {.width = {{4, 3}}, .boundary = {edge}})
                    .local_with_halo()
                    .to_vector<float>(),
                std::vector<float>(first, first + x.local().numel() + 7));
    };
    check(Periodic(), {2, 0, 1, 2, 0, 1, 2, 0, 1, 2});
    check(Reflect(), {0, 1, 2, 1, 0, 1, 2, 1, 0, 1});
    check(ReplicateEdge(), {0, 0, 0, 0, 0, 1, 2, 2, 2, 2});
    check(Constant(9), {9, 9, 9, 9, 0, 1, 2, 9, 9, 9});
  });
}

TEST_CASE("long halos are in flight together and move only ghost cells", "[ranks][devices]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const HaloOptions options = {.width = {0, 1}, .boundary = {Constant(), Periodic()}};
    const ShardTensor a = with_halo(zeros(ShardSpec(mesh, {200000, 6}, {Shard(1)})), options);
    const ShardTensor b = empty_like(a);
    a.local().fill(1);
    b.local().fill(2);
    const int64_t sent = world.traffic().bytes_sent;
    {
      HaloExchange first = start_halo_exchange(a);
      HaloExchange second = start_halo_exchange(b);
      (world.rank() == 0 ? first : second).wait();
    }
    EXPECT_EQ(world.traffic().bytes_sent - sent, int64_t{2} * 2 * 200000 * 8);
    EXPECT_EQ(std::ranges::count(padded_values(a), 1), a.local_with_halo().numel());
    EXPECT_EQ(std::ranges::count(padded_values(b), 2), a.local_with_halo().numel());
  });
}

TEST_CASE("other calls may come between a halo's start and its wait", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    const DeviceMesh pair(world, {2}, on_backend());
    const ShardTensor u = with_halo(zeros(ShardSpec(mesh, {4, 700000}, {Shard(0)})),
                                    {.width = {1, 0}, .boundary = {Periodic(), Periodic()}});
    u.local().fill(1);
    HaloExchange exchange = start_halo_exchange(u);
    sum(zeros(ShardSpec(pair, {2}, {Shard(0)})));
    world.agree([] {});
    exchange.wait();
    EXPECT_EQ(std::ranges::count(padded_values(u), 1), 3 * 700000);
  });
}

TEST_CASE("with_halo resolves Partial, and bad halos throw on every rank", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x =
        from_local(from_vector<int>({1}, {1}).to(mesh.device()), mesh, {Partial()});
    EXPECT_EQ(padded_values(with_halo(x, {.width = {1}, .boundary = {Constant(5)}})),
              {5, 1.0 * world.size(), 5});
    EXPECT_ERROR(with_halo(x, {.width = {1, 1}}), "with_halo", "2 widths", "[1]");
    EXPECT_ERROR(with_halo(x, {.width = {-1}}), "-1", "negative");
    EXPECT_ERROR(with_halo(x, {.width = {INT64_MAX}}), "overflows");
    EXPECT_ERROR(with_halo(x, {.width = {1}, .boundary = {Constant(0.5)}}), "int32", "0.5");
    EXPECT_ERROR(with_halo(zeros(ShardSpec(mesh, {3}, {Shard(0)})),
                           {.width = {1 << 30}, .boundary = {Periodic()}}),
                 "1073741824", "smaller width");
    EXPECT_ERROR(exchange_halo(x), "exchange_halo", "no ghost cells", "with_halo");
    EXPECT_ERROR(accumulate_halo(x), "accumulate_halo", "no ghost cells");
    const ShardTensor none = zeros(ShardSpec(mesh, {0}, {Shard(0)}));
    EXPECT_EQ(padded_values(with_halo(none, {.width = {1}, .boundary = {Periodic()}})), {0, 0});
  });
}

}  // namespace
}  // namespace shardtensor::test
