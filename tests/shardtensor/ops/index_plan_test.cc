#include <algorithm>
#include <numeric>

#include "shardtensor/mesh/mesh_state.h"
#include "tests/shardtensor/ops/finite_differences.h"

namespace shardtensor::test {
namespace {

// The indices repeat and count from either end, or else are distinct and in order.
Index random_row_indices(Random& random, int extent) {
  Index indices;
  if (random.chance(40)) {
    for (int row = 0; row < extent; ++row) {
      if (random.chance(60)) indices.push_back(row);
    }
    if (random.chance(50)) std::ranges::reverse(indices);
    return indices;
  }
  indices.resize(random.between(0, 25));
  for (int64_t& index : indices) index = random.between(-extent, extent - 1);
  return indices;
}

ShardTensor indices_under(const Index& indices, const ShardSpec& spec) {
  return from_function<int32_t>(spec, [&](const Shape& i) { return indices[i[0]]; });
}

IndexPlan plan_for_own(const ShardSpec& spec, const Index& indices) {
  return IndexPlan::from_local(spec, from_vector(indices, {indices.size()}));
}

void try_random_index_plan(Sweep& sweep) {
  Random& random = sweep.random;
  const int extent = random.pick<int>({1, 7, 300});
  const Index indices = random_row_indices(random, extent);
  const int64_t count = std::ssize(indices);
  const IndexPlan plan(sweep.spec({extent, 2}), indices_under(indices, sweep.spec({count})));
  const auto in_table = [&](Index at) {
    at[0] = (indices[at[0]] + extent) % extent;
    return at;
  };
  for (int use = 0; use < 2; ++use) {
    const Shape table = random.pick<Shape>({{extent}, {extent, 3}, {extent, 2, 5}, {extent, 0}});
    Shape list = table;
    list[0] = count;
    const bool starts = random.chance(50);
    const bool has_target = random.chance(50);
    const auto gathered = [&](const Tensors& in) {
      const ShardTensor out = has_target ? empty(sweep.spec(list), in[0].dtype()) : ShardTensor();
      return starts ? plan.start_gather(in[0], out).wait() : plan.gather(in[0], out);
    };
    const auto plain_gathered = [&](const Arrays& in) {
      Array y(list);
      for_each_index(list, [&](const Index& at) { y[at] = in[0][in_table(at)]; });
      return y;
    };
    const auto added = [&](const Tensors& in) {
      const ShardTensor target = has_target ? in[1] * 1 : ShardTensor();
      return starts ? plan.start_scatter_add(in[0], target).wait()
                    : plan.scatter_add(in[0], target);
    };
    const auto plain_added = [&](const Arrays& in) {
      Array y = has_target ? in[1] : Array(table);
      for_each_index(list, [&](const Index& at) { y[in_table(at)] += in[0][at]; });
      return y;
    };
    sweep.expect_match({gathered, plain_gathered}, {table});
    sweep.expect_match({added, plain_added},
                       has_target ? std::vector{list, table} : std::vector{list});
  }
}

TEST_CASE("an index plan and its gradients match plain loops on any layout", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 31);
    sweep.repeat(12, [&] { try_random_index_plan(sweep); });
  });
}

TEST_CASE("a rank gets the rows that it asked for, of any dtype and width", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    // The ranks want their own rows and then ghosts, nothing, and rows in no order.
    const std::vector<Index> wanted = {{0, 1, 4, 2, 5}, {}, {4, 0, 4, 0, 1}};
    const Index& own = wanted[world.rank()];
    const auto rows_of = [&](int64_t width) {
      return ShardSpec(mesh, {6, width}, {Shard(0)}, {{2, 3, 1}, {}});
    };
    const IndexPlan plan = plan_for_own(rows_of(1), own);
    EXPECT_EQ(plan.gathered_spec().local_box().shape, {own.size()});
    for (const DType dtype : all_dtypes()) {
      for (const int64_t width : {1, 2, 3, 4, 5}) {
        set_context(to_string(dtype) + " in rows of " + std::to_string(width));
        const auto number = [&](int64_t value) {
          return dtype == DType::kBool ? std::min<int64_t>(value, 1) : value;
        };
        Index expected;
        Values sums;
        for (const int64_t row : own) {
          for (int64_t k = 0; k < width; ++k) expected.push_back(number(row * width + k));
        }
        for (int64_t k = 0; k < 6 * width; ++k)
          sums.push_back(static_cast<double>(number(k * Index{4, 3, 2, 1, 4, 2}[k / width])));
        const ShardTensor x = astype(shardtensor::arange(rows_of(width)), dtype);
        const ShardTensor rows = plan.gather(x);
        const ShardTensor out = plan.gather(x, zeros_like(rows));
        EXPECT_EQ(values_of(rows.local().to(Device::cpu())), expected);
        EXPECT_EQ(values_of(out.local().to(Device::cpu())), expected);
        plan.scatter_add(rows, x);
        EXPECT_EQ(values_in(x), sums);
      }
    }
  });
}

TEST_CASE("an index exchange reads at its start, and writes when it completes",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor leaf = along(mesh, {1, 2, 3, 4}).set_requires_grad();
    const IndexPlan plan(leaf.spec(), along(mesh, {3, 0, 0, 1}, DType::kInt64));
    const ShardTensor x = leaf * 1;
    const ShardTensor rows = along(mesh, {10, 20, 30, 40});
    const ShardTensor target = zeros_like(rows);
    IndexExchange gather = plan.start_gather(x);
    {
      const IndexExchange scatter = plan.start_scatter_add(rows, target);
      x *= 5;
      assign(rows, 0);
      assign(target, sum(detach(x)));
    }
    EXPECT_EQ(values_in(target), {100, 90, 50, 60});
    IndexExchange moved = std::move(gather);
    EXPECT_EQ(values_in(moved.wait()), {4, 1, 1, 2});
    sum(moved.wait()).backward();
    EXPECT_EQ(values_in(leaf.grad()), {2, 1, 0, 1});

    plan.gather(target, target);
    EXPECT_EQ(values_in(target), {60, 100, 100, 90});
    plan.scatter_add(target, target);
    EXPECT_EQ(values_in(target), {260, 190, 100, 150});
  });
}

TEST_CASE("an index plan has second and forward derivatives, also in compile", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {1, -2, 0.5, 3, 0.25}, DType::kFloat64);
    const IndexPlan plan(x.spec(), along(mesh, {4, 0, 0, 2, 1, 4, 3}, DType::kInt64));
    const auto step = [&](const Tensors& in) {
      IndexExchange exchange = plan.start_gather(roll(in[0], 1, 0) * 2);
      const ShardTensor fluxes = sin(plan.gather(in[0])) * exchange.wait();
      return plan.scatter_add(fluxes, in[0] * in[0]) + plan.start_scatter_add(fluxes).wait();
    };
    expect_derivatives_match_differences(step, {x});
    expect_derivatives_match_differences(compile(step), {x});
    EXPECT_EQ(values_in(compile(step)(Tensors{x})), values_in(step({x})));
  });
}

TEST_CASE("an index plan talks to few ranks, and then only to its peers", "[ranks]") {
  on_ranks({4, 29}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const int64_t size = world.size();
    const ShardTensor x = shardtensor::arange(ShardSpec(mesh, {1000 * size}, {Shard(0)}));
    const ShardSpec list(mesh, {600 * size}, {Shard(0)});
    // Each rank wants 200 rows, three times each, of the rank three places on.
    const ShardTensor index = from_function<int64_t>(
        list, [&](const Shape& i) { return (i[0] / 600 + 3) % size * 1000 + i[0] % 200 * 5; });
    const auto ranks_sent_to_in = [&](const std::function<void()>& fn) {
      const auto& counters = mesh.state().world_group->channel().link_state().to;
      const auto before = counters;
      fn();
      int ranks = 0;
      for (int rank = 0; rank < size; ++rank)
        ranks += rank != world.rank() && counters[rank].streams != before[rank].streams ? 1 : 0;
      return ranks;
    };
    IndexPlan plan;
    EXPECT(ranks_sent_to_in([&] { plan = IndexPlan(x.spec(), index); }) <= 11);
    ShardTensor rows;
    EXPECT_EQ(ranks_sent_to_in([&] { rows = plan.gather(x); }), 1);
    EXPECT_EQ(ranks_sent_to_in([&] { plan.scatter_add(rows); }), 1);
    EXPECT_EQ(rows.local().to_vector<int64_t>(), index.local().to_vector<int64_t>());
    const int64_t allocations = memory_stats().system_allocations;
    EXPECT_EQ(received_in(world, [&] { plan.gather(x, rows); }), 200 * 8);
    if (are_ranks_processes()) EXPECT_EQ(memory_stats().system_allocations, allocations);
  });
}

TEST_CASE("an index plan refuses bad arguments on every rank", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const DeviceMesh other(world, {-1, 1}, on_backend());
    const ShardTensor x = along(mesh, {1, 2, 3, 4, 5});
    const bool is_last = world.rank() == world.size() - 1;
    EXPECT_ERROR(plan_for_own(x.spec(), {0, is_last ? 5 : 1}), "IndexPlan", "index 5", "extent 5");
    EXPECT_ERROR(plan_for_own(x.spec(), {is_last ? -6 : 1}), "index -6");
    EXPECT_ERROR(IndexPlan::from_local(x.spec(), from_vector<uint64_t>({UINT64_MAX}, {1})),
                 "index 18446744073709551615");
    EXPECT_ERROR(IndexPlan(x.spec(), x), "integer dtype", "float32");
    EXPECT_ERROR(plan_for_own(sum(x).spec(), {}), "no rows");
    EXPECT_ERROR(IndexPlan().gather(x), "undefined");
    const IndexPlan plan(x.spec(), along(mesh, {4, 0}, DType::kInt8));
    const ShardTensor rows = plan.gather(x);
    EXPECT_ERROR(plan.gather(rows), "IndexPlan::gather", "5 rows", "[2]");
    EXPECT_ERROR(plan.scatter_add(x), "scatter_add", "2 rows", "[5]");
    EXPECT_ERROR(plan.start_gather(x, x), "shape [2]");
    EXPECT_ERROR(plan.start_scatter_add(rows, astype(x, DType::kInt32)), "float32", "int32");
    EXPECT_ERROR(plan.start_scatter_add(rows, clone(x).set_requires_grad()), "leaf");
    EXPECT_ERROR(plan.gather(zeros(ShardSpec(other, {5}, {Shard(0), Replicate()}))), "mesh");
    if (world.size() > 1) {
      const no_communication guard;
      EXPECT_ERROR(plan.gather(x), "no_communication");
    }
    EXPECT_EQ(values_in(plan.scatter_add(rows)), {1, 0, 0, 0, 5});
  });
}

}  // namespace
}  // namespace shardtensor::test
