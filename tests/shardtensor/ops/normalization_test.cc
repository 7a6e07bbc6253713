#include <cmath>
#include <map>

#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// This is large enough that two nearly equal values do not magnify rounding.
constexpr double kEps = 0.01;

using IndexMap = std::function<Index(const Index&)>;

// Elements with the same `population_of` are normalised together. `in` is x, the weight and the
// bias.
Array plain_norm(const Arrays& in, const IndexMap& population_of, const IndexMap& parameter_of) {
  std::map<Index, std::vector<Index>> populations;
  for_each_index(in[0].shape, [&](const Index& i) { populations[population_of(i)].push_back(i); });
  Array y(in[0].shape);
  for (const auto& [name, members] : populations) {
    const auto count = static_cast<double>(members.size());
    Real mean = 0;
    Real variance = 0;
    for (const Index& i : members) mean += in[0][i] / count;
    for (const Index& i : members) variance += (in[0][i] - mean) * (in[0][i] - mean) / count;
    for (const Index& i : members) {
      y[i] = (in[0][i] - mean) / sqrt(variance + kEps);
      if (in.size() > 1) y[i] = y[i] * in[1][parameter_of(i)];
      if (in.size() > 2) y[i] += in[2][parameter_of(i)];
    }
  }
  return y;
}

NormalizeOptions options_from(Tensors in) {
  in.resize(3);
  return {in[1], in[2], kEps};
}

Index channel_of(const Index& i) { return {i[1]}; }

Trial group_trial(int64_t groups, int64_t per_group) {
  return {[=](const Tensors& in) { return group_norm(in[0], groups, options_from(in)); },
          [=](const Arrays& in) {
            return plain_norm(
                in, [=](const Index& i) { return Index{i[0], i[1] / per_group}; }, channel_of);
          }};
}

void try_random_norm(Sweep& sweep) {
  Random& random = sweep.random;
  const int groups = random.between(1, 3);
  const int per_group = random.between(1, 3);
  const int kind = random.between(0, 4);
  Shape shape = {random.between(1, 4), groups * per_group};
  for (int dims = random.between(kind == 1 ? 1 : 0, 2); dims > 0; --dims)
    shape.push_back(dims == 1 && random.chance(30) ? random.between(16, 40) : random.between(2, 6));
  if (shape.size() == 4 && random.chance(30)) shape[2] = 1;
  if (kind == 2 && shape.numel() == shape[1]) shape[0] = 2;
  Shape parameters = {shape[1]};
  Trial trial = group_trial(groups, per_group);
  if (kind == 1) {
    trial = group_trial(shape[1], 1);
    trial.ours = [](const Tensors& in) { return instance_norm(in[0], options_from(in)); };
  } else if (kind == 2) {
    trial.ours = [](const Tensors& in) {
      return batch_norm(in[0], {options_from(in).weight, options_from(in).bias, kEps});
    };
    trial.plain = [](const Arrays& in) { return plain_norm(in, channel_of, channel_of); };
  } else if (kind == 3) {
    const int first = random.between(0, shape.size() - 1);
    parameters = Index(shape.begin() + first, shape.end());
    trial.ours = [=](const Tensors& in) { return layer_norm(in[0], parameters, options_from(in)); };
    trial.plain = [=](const Arrays& in) {
      return plain_norm(
          in, [=](const Index& i) { return Index(i.begin(), i.begin() + first); },
          [=](const Index& i) { return Index(i.begin() + first, i.end()); });
    };
  }
  std::vector shapes = {shape};
  shapes.resize(random.pick<int>({1, 2, 3, 3}), parameters);
  sweep.expect_match(trial, shapes);
}

void try_random_linear(Sweep& sweep) {
  const int64_t inputs = sweep.random.between(1, 5);
  const int64_t outputs = sweep.random.between(1, 5);
  const auto plain = [=](const Arrays& in) {
    Array y({2, 3, outputs});
    for_each_index(y.shape, [&](const Index& i) {
      y[i] = in[2][{i[2]}];
      for (int64_t k = 0; k < inputs; ++k) y[i] += in[0][{i[0], i[1], k}] * in[1][{i[2], k}];
    });
    return y;
  };
  sweep.expect_match({[](const Tensors& in) { return linear(in[0], in[1], in[2]); }, plain},
                     {{2, 3, inputs}, {outputs, inputs}, {outputs}});
}

TEST_CASE("norms, linear and their gradients match plain loops", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 6);
    sweep.repeat(
        40, [&] { sweep.random.chance(85) ? try_random_norm(sweep) : try_random_linear(sweep); });
  });
}

TEST_CASE("group norm with the batch sharded keeps samples apart", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const ShardSpec parameter(mesh, {4}, {Replicate(), Replicate()});
    Random random(7);
    for (const Placement second : {Shard(0), Shard(1), Shard(2)}) {
      const ShardSpec spec(mesh, {3, 4, 5}, {Shard(0), second});
      expect_match(group_trial(2, 2), {spec, parameter, parameter}, DType::kFloat32, random);
    }
    const ShardTensor x = normal(ShardSpec(mesh, {3, 4, 5}, {Shard(0), Shard(0)}));
    EXPECT_EQ(received_in(world, [&] { group_norm(x, 2); }), 0);
  });
}

TEST_CASE("a norm of many slabs matches plain loops") {
  const DeviceMesh mesh(World::alone(), {1});
  const ShardSpec parameter(mesh, {4}, {Replicate()});
  Random random(8);
  expect_match(group_trial(2, 2),
               {ShardSpec(mesh, {1, 4, 17000}, {Shard(2)}), parameter, parameter}, DType::kFloat32,
               random);
}

TEST_CASE("layer norm of whole rows matches plain loops", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const Trial trial = {
        [](const Tensors& in) { return layer_norm(in[0], {43}, options_from(in)); },
        [](const Arrays& in) {
          return plain_norm(
              in, [](const Index& i) { return Index{i[0]}; },
              [](const Index& i) { return Index{i[1]}; });
        }};
    const ShardSpec parameter(mesh, {43}, {Replicate()});
    Random random(9);
    for (const int64_t rows : {1, 2, 200}) {
      expect_match(trial, {ShardSpec(mesh, {rows, 43}, {Shard(0)}), parameter, parameter},
                   DType::kFloat32, random);
    }

    // The mean of the first row is not a float32, and the squares of the second do not fit one.
    const double large = 0x1p23;
    const ShardSpec spec(mesh, {2, 5}, {Shard(0)});
    const Values y = values_in(layer_norm(
        sharded({large, large, large, large, large + 1, 1e25, 0, 0, 0, 0}, spec), {5}, {.eps = 0}));
    const Values expected = {-0.5, -0.5, -0.5, -0.5, 2, 2, -0.5, -0.5, -0.5, -0.5};
    for (size_t i = 0; i < y.size(); ++i) EXPECT(std::abs(y[i] - expected[i]) < 1e-6);

    // Halves give what float32 does, rounded once.
    const auto draw = [&] {
      return normal(ShardSpec(mesh, {400, 43}, {Shard(0)}), {.dtype = DType::kBFloat16});
    };
    const ShardTensor half = draw().set_requires_grad();
    const ShardTensor single = astype(half.detach(), DType::kFloat32).set_requires_grad();
    const ShardTensor of_half = layer_norm(half, {43});
    const ShardTensor of_single = astype(layer_norm(single, {43}), DType::kBFloat16);
    EXPECT_EQ(values_in(of_half), values_in(of_single));
    const ShardTensor gradient = draw();
    of_half.backward(gradient);
    of_single.backward(gradient);
    EXPECT_EQ(values_in(half.grad()), values_in(astype(single.grad(), DType::kBFloat16)));
  });
}

TEST_CASE("statistics stay accurate for a large mean on uneven shards", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {2}, on_backend()), {1, 1, 5}, {Shard(2)});
    const Values y = values_in(group_norm(sharded({10000, 10001, 10002, 10003, 10014}, spec), 1));
    EXPECT(std::abs(y[4] - 1.9612) < 5e-5 && std::abs(y[0] + 4 / std::sqrt(26)) < 1e-6);
    // The mean, 2^23 + 0.2, is not a float32.
    const Values z = values_in(instance_norm(sharded({0, 0, 0, 0, 1}, spec) + 0x1p23, {.eps = 0}));
    EXPECT(std::abs(z[0] + 0.5) < 1e-6 && std::abs(z[4] - 2) < 1e-6);
    // The squares of these values do not fit a float32.
    EXPECT(std::abs(values_in(instance_norm(sharded({0, 0, 0, 0, 1e25}, spec)))[4] - 2) < 1e-6);
  });
}

TEST_CASE("batch norm moves its running statistics once, and uses them after training",
          "[ranks][devices]") {
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x =
        sharded({1, 10, 2, 10, 6, 40}, ShardSpec(mesh, {3, 2}, {Shard(0)}), DType::kFloat64)
            .set_requires_grad();
    BatchNormOptions options = {.eps = 0,
                                .running_mean = full(ShardSpec(mesh, {2}, {Replicate()}), 1.0),
                                .running_var = full(ShardSpec(mesh, {2}, {Shard(0)}), 1.0),
                                .training = true,
                                .momentum = 0.5};
    sum(checkpoint([&](const Tensors& in) { return batch_norm(in[0], options); }, {x})).backward();
    EXPECT_EQ(values_in(options.running_mean), {2, 10.5});
    EXPECT_EQ(values_in(astype(options.running_var, DType::kFloat32)), {4, 150.5});

    options.training = false;
    options.weight = along(mesh, {3, 1}, DType::kFloat64);
    x.clear_grad();
    const ShardTensor y = select(batch_norm(x, options), 1, 0);
    sum(y).backward();
    EXPECT_EQ(values_in(astype(y, DType::kFloat32)), {-1.5, 0, 6});
    EXPECT_EQ(values_in(astype(x.grad(), DType::kFloat32)), {1.5, 0, 1.5, 0, 1.5, 0});
    EXPECT_EQ(values_in(options.running_mean), {2, 10.5});
  });
}

TEST_CASE("norms that make no sense fail on all ranks", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor x = normal(ShardSpec(mesh, {1, 6, 4}, {Shard(2)}));
    const ShardTensor five = along(mesh, {1, 2, 3, 4, 5});
    EXPECT_ERROR(group_norm(x, 4), "group_norm:", "6 channels", "4 groups");
    EXPECT_ERROR(group_norm(five, 1), "[batch, channels");
    EXPECT_ERROR(group_norm(x, 2, {.weight = five}), "weight", "[5]", "[6]");
    EXPECT_ERROR(layer_norm(x, {6}), "layer_norm:", "[6]");
    EXPECT_ERROR(layer_norm(x, {4}, {.eps = -1}), "eps is -1");
    EXPECT_ERROR(instance_norm(slice(x, 2, 0, 1)), "more than one value");
    EXPECT_ERROR(batch_norm(slice(x, 2, 0, 1)), "more than one value");
    EXPECT_ERROR(batch_norm(x, {.running_mean = five}), "both");
    EXPECT_ERROR(batch_norm(x, {.running_mean = five, .running_var = five}), "[5]", "[6]");
    EXPECT_ERROR(linear(x, five), "linear:", "[outputs, inputs]");
    EXPECT(std::abs(sum(layer_norm(x, {4})).item<double>()) < 1e-12);
  });
}

}  // namespace
}  // namespace shardtensor::test
