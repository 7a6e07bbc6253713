// The table of operators checks these operators' values and derivatives. These cases check what
// they send, their errors, and their special values.

#include <cmath>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

ShardTensor ids_under(const Values& values, const ShardSpec& spec) {
  return sharded(values, spec, DType::kInt64);
}

TEST_CASE("embedding by replicated indices sends nothing", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor ids = ids_under({3, 0, 3, 1}, ShardSpec(mesh, {2, 2}, {Replicate()}));
    for (const auto& [held, given] :
         {std::pair(Shard(0), Partial()), {Shard(1), Shard(2)}, {Replicate(), Replicate()}}) {
      const ShardTensor table =
          sharded({0, 1, 2, 3, 4, 5, 6, 7}, ShardSpec(mesh, {4, 2}, {held})).set_requires_grad();
      ShardTensor rows;
      {
        const no_communication guard;
        rows = embedding(ids, table, {.padding_index = -3});
        rows.backward(full(ShardSpec(mesh, {2, 2, 2}, {Replicate()}), 1.0F));
      }
      EXPECT_EQ(rows.placements()[0], given);
      EXPECT_EQ(values_in(rows), {6, 7, 0, 1, 6, 7, 2, 3});
      EXPECT_EQ(table.grad().spec(), table.spec());
      EXPECT_EQ(values_in(table.grad()), {1, 1, 0, 0, 0, 0, 2, 2});
      const auto look_up = [&](const std::vector<ShardTensor>& tables) {
        return embedding(ids, tables[0], {.padding_index = 1});
      };
      EXPECT_EQ(values_in(jvp(look_up, {table}, {table.detach()}).tangent),
                {6, 7, 0, 1, 6, 7, 0, 0});
    }
  });
}

TEST_CASE("the gradient of a bfloat16 table is rounded once", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    for (const Placement asked : {Replicate(), Shard(0)}) {
      const ShardTensor table =
          zeros(ShardSpec(mesh, {2, 1}, {Shard(0)}), DType::kBFloat16).set_requires_grad();
      sum(embedding(full(ShardSpec(mesh, {1024}, {asked}), 1), table)).backward();
      EXPECT_EQ(values_in(table.grad()), {0, 1024});
    }
  });
}

TEST_CASE("an Embedding has a normal weight, with zeros at its padding index", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    nn::Embedding layer(mesh, 50, 40, {.padding_index = -1});
    EXPECT_EQ(layer.parameters().size(), 1U);
    EXPECT_EQ(layer.parameters()[0].name, "weight");
    EXPECT(std::abs(shardtensor::std(layer.weight()).item<double>() - 1) < 0.1);
    const ShardTensor rows = layer(along(mesh, {49, 7}, DType::kInt32));
    EXPECT_EQ(values_in(select(rows, 0, 0)), Values(40, 0));
    EXPECT_EQ(values_in(select(rows, 0, 1)), values_in(select(layer.weight(), 0, 7)));
    sum(rows).backward();
    EXPECT_EQ(sum(layer.weight().grad()).item<double>(), 40);
    EXPECT_ERROR(nn::Embedding(mesh, 0, 4), "Embedding:", "[0, 4]");
    EXPECT_ERROR(nn::Embedding(mesh, 3, 4, {.padding_index = 3}), "padding index 3", "-3 to 2");
  });
}

TEST_CASE("taking and scattering along a dimension that is whole send nothing",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardSpec by_columns(mesh, {3, 4}, {Shard(1)}, {{}, {3, 0, 1}});
    const ShardSpec whole(mesh, {3, 4}, {Replicate()});
    const ShardTensor x = normal(by_columns).set_requires_grad();
    const ShardTensor list = ids_under({2, 0, 2}, ShardSpec(mesh, {3}, {Replicate()}));
    const no_communication guard;
    for (const ShardTensor& index : {randint(by_columns, 0, 3), randint(whole, 0, 3)}) {
      EXPECT_EQ(take_along_axis(x, index, 0).spec(), by_columns);
      for (const ScatterOp op : {ScatterOp::kSum, ScatterOp::kMean, ScatterOp::kMax}) {
        const ShardTensor total = scatter_reduce(zeros(whole), 0, index, x, op) +
                                  scatter_reduce(x, 0, list, x, op, {.include_self = false});
        EXPECT_EQ(total.spec(), by_columns);
        total.backward(full_like(total, 1));
      }
    }
    // Nor do picking one logit of each row, and making the labels that match the logits.
    EXPECT_EQ(take_along_axis(x, unsqueeze(list, 1), 1).placements()[0], Partial());
    EXPECT_EQ(one_hot(list, by_columns).spec(), by_columns);
  });
}

TEST_CASE("equal extremes of a scatter share the gradient", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor index = along(mesh, {0, 1, 0, 1, 3, 0, 3}, DType::kInt64);
    for (const bool include_self : {true, false}) {
      const ShardTensor x = along(mesh, {5, 0, 7, 0}).set_requires_grad();
      const ShardTensor source =
          along(mesh, {5, NAN, 5, 1, -HUGE_VAL, 2, -HUGE_VAL}).set_requires_grad();
      const ShardTensor best =
          scatter_reduce(x, 0, index, source, ScatterOp::kMax, {.include_self = include_self});
      EXPECT_EQ(values_in(where(isnan(best), 9, best)), {5, 9, 7, include_self ? 0 : -HUGE_VAL});
      best.backward(full_like(best, 6));
      EXPECT_EQ(values_in(x.grad()), include_self ? Values{2, 0, 6, 6} : Values{0, 0, 6, 0});
      EXPECT_EQ(values_in(source.grad()),
                include_self ? Values{2, 6, 2, 0, 0, 0, 0} : Values{3, 6, 3, 0, 3, 0, 3});
    }
    // The order of the terms does not show in the sign of a zero.
    const ShardTensor signs = along(mesh, {-0.0, 0.0});
    const ShardTensor swap = along(mesh, {1, 0}, DType::kInt64);
    EXPECT_EQ(values_in(1 / scatter_reduce(signs, 0, swap, signs, ScatterOp::kMax)),
              Values(2, HUGE_VAL));
    EXPECT_EQ(values_in(1 / scatter_reduce(signs, 0, swap, signs, ScatterOp::kMin)),
              Values(2, -HUGE_VAL));
  });
}

TEST_CASE("lookups give the same results and gradients inside compile", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto model = [](const ShardTensor& table, const ShardTensor& ids) {
      const ShardTensor rows =
          embedding(ids + 1, table * 2, {.padding_index = 2}) + one_hot(ids % 2, 2);
      const ShardTensor best =
          scatter_reduce(table, 0, ids, rows, ScatterOp::kMax, {.include_self = false});
      const ShardTensor means = scatter_reduce(best, 0, ids, rows, ScatterOp::kMean);
      const ShardTensor taken = take_along_axis(means, unsqueeze(ids, 1), 0);
      return sum(grid_sample(reshape(means, {1, 1, 4, 2}), reshape(taken / 32, {1, 5, 1, 2})));
    };
    const ShardTensor table =
        sharded({3, 1, 4, 1, 5, 9, 2, 6}, ShardSpec(mesh, {4, 2}, {Shard(0)}), DType::kFloat64)
            .set_requires_grad();
    const ShardTensor ids = along(mesh, {2, 0, 1, 2, 0}, DType::kInt64);
    const ShardTensor eager = model(table, ids);
    const ShardTensor fused = compile(model)(table, ids);
    EXPECT(std::abs((fused - eager).item<double>()) < 1e-12);
    EXPECT(max(abs(grad(fused, {table})[0] - grad(eager, {table})[0])).item<double>() < 1e-12);
  });
}

TEST_CASE("grid_sample fetches only the cells that its points need", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor image =
        shardtensor::arange(ShardSpec(mesh, {1, 2, 9, 5}, {Shard(2)}), {.start = 0.0});
    // Each point lies half a cell below the cell that has its index.
    const ShardTensor grid =
        from_function<double>(ShardSpec(mesh, {1, 9, 5, 2}, {Shard(1)}), [](const Shape& i) {
          return i[3] == 0 ? static_cast<double>(i[2]) / 2 - 1
                           : (static_cast<double>(i[1]) + 0.5) / 4 - 1;
        });
    ShardTensor samples;
    const int64_t received =
        received_in(world, [&] { samples = grid_sample(image, grid, {.align_corners = true}); });
    EXPECT_EQ(received, world.rank() < 2 ? 2 * 5 * 8 : 0);
    EXPECT_EQ(samples.spec(), image.spec());
    EXPECT_EQ(values_in(slice(samples, 2, 0, 8)), values_in(slice(image, 2, 0, 8) + 2.5));

    const ShardTensor far =
        sharded({NAN, NAN, HUGE_VAL, 0, -1e30, 0}, ShardSpec(mesh, {1, 1, 3, 2}, {Shard(2)}));
    EXPECT_EQ(values_in(grid_sample(image, far, {.align_corners = true})), {0, 0, 0, 45, 0, 0});
    EXPECT_EQ(values_in(grid_sample(image, far, {.padding = GridPadding::kBorder})),
              {0, 24, 20, 45, 69, 65});
  });
}

TEST_CASE("argmin and argmax find the first extreme of long lines and wide columns",
          "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    constexpr int64_t kLength = 1100;
    Values lines(3 * kLength, 1);
    lines[300] = lines[301] = lines[900] = 2;
    lines[700] = 0.0;
    lines[1099] = -0.0;
    lines[kLength + 5] = HUGE_VAL;
    lines[kLength + 600] = lines[kLength + 1050] = -NAN;
    lines[2 * kLength + 1099] = -3;
    Values best_rows(kLength, 0);
    best_rows[5] = best_rows[600] = best_rows[700] = best_rows[1050] = best_rows[1099] = 1;
    for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16}) {
      const ShardTensor x = sharded(lines, ShardSpec(mesh, {3, kLength}, {Shard(1)}), dtype);
      EXPECT_EQ(values_in(argmax(x, 1)), {300, 600, 0});
      EXPECT_EQ(values_in(argmin(transpose(x), 0)), {700, 600, 1099});
      EXPECT_EQ(values_in(argmax(x, 0)), best_rows);
    }
  });
}

TEST_CASE("lookups that make no sense fail on all ranks", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor x = full(ShardSpec(mesh, {4, 3}, {Replicate()}), 1.0);
    // Only the last rank has the bad index.
    const ShardTensor high = along(mesh, {0, 1, 4}, DType::kInt64);
    const ShardTensor low = along(mesh, {0, 1, -1}, DType::kInt64);
    const ShardTensor rows = slice(x, 0, 0, 3);
    EXPECT_ERROR(embedding(high, x), "embedding:", "index 4", "0 to 3");
    EXPECT_ERROR(embedding(low, x), "index -1");
    EXPECT_ERROR(embedding(x, high), "before the table", "float64");
    EXPECT_ERROR(embedding(high, unsqueeze(x, 0)), "matrix");
    EXPECT_ERROR(embedding(high, x, {.padding_index = 4}), "padding index 4");
    EXPECT_ERROR(one_hot(high, 4), "one_hot:", "index 4");
    EXPECT_ERROR(one_hot(low, 4), "index -1");
    EXPECT_ERROR(one_hot(low, -1), "-1 classes");
    EXPECT_ERROR(one_hot(high, x.spec()), "followed by the classes");
    EXPECT_ERROR(take_along_axis(x, unsqueeze(high, 0), 0), "take_along_axis:", "index 4",
                 "-4 to 3");
    EXPECT_ERROR(take_along_axis(x, high, 0), "as many dimensions");
    EXPECT_ERROR(take_along_axis(x, unsqueeze(low, 1), 1), "along dimension 0");
    EXPECT_ERROR(scatter_reduce(x, 0, high, rows, ScatterOp::kMax), "scatter_reduce:", "index 4");
    EXPECT_ERROR(scatter_reduce(x, 0, unsqueeze(low, 1), rows, ScatterOp::kSum), "[3, 3]", "[3]");
    EXPECT_ERROR(scatter_reduce(x, 1, low, rows, ScatterOp::kSum), "except along dimension 1");
    EXPECT_ERROR(scatter_reduce(x > 0, 0, low, rows > 0, ScatterOp::kMean), "bools");
    const ShardTensor image = reshape(x, {1, 2, 3, 2});
    EXPECT_ERROR(grid_sample(x, image), "grid_sample:", "2 or 3 dimensions");
    EXPECT_ERROR(grid_sample(image, transpose(image, 2, 3)), "2 coordinates");
    EXPECT_ERROR(grid_sample(slice(image, 2, 0, 0), image), "no cells along dimension 2");
    EXPECT_ERROR(grid_sample(image, image, {.mode = Interpolation::kBicubic}), "bicubic");
    EXPECT_EQ(sum(embedding(low + 1, x)).item<double>(), 9);
  });
}

}  // namespace
}  // namespace shardtensor::test
