#include <cmath>
#include <complex>
#include <numbers>

#include "tests/support/plain_array.h"
#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

std::vector<std::string> names_of(const nn::NamedTensors& tensors) {
  std::vector<std::string> names;
  for (const nn::NamedTensor& named : tensors) names.push_back(named.name);
  return names;
}

TEST_CASE("a module names its parts, and passes on its mode and its state", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto make = [&](const DeviceMesh& where) {
      const auto tied = std::make_shared<nn::Linear>(where, 2, 2);
      return nn::Sequential{tied, nn::BatchNorm(where, 2), nn::Dropout(0.5), tied};
    };
    nn::Sequential model = make(mesh);
    EXPECT_EQ(names_of(model.parameters()), {"0.weight", "0.bias", "1.weight", "1.bias"});
    EXPECT_EQ(names_of(model.buffers()),
              {"1.running_mean", "1.running_var", "1.num_batches_tracked"});
    EXPECT_EQ(model.state_dict().size(), 9U);

    const ShardTensor x = sharded({1, 2, 3, 5, 8, 13, 0, 1}, ShardSpec(mesh, {4, 2}, {Shard(0)}));
    sum(model(x)).backward();
    EXPECT_EQ(values_in(model.state_dict().at("1.num_batches_tracked")), {1});
    model.zero_grad();
    model.eval();
    EXPECT(!model.children()[2].second->is_training());
    EXPECT_EQ(values_in(model(x)), values_in(model(x)));
    EXPECT_EQ(values_in(model.state_dict().at("1.num_batches_tracked")), {1});

    const nn::Sequential other = make(mesh_of_rank(world, world.size() - 1));
    const Values before = snapshot(other);
    nn::StateDict wrong = model.state_dict();
    wrong["3.bias"] = zeros(whole(mesh, {3}), DType::kFloat32);
    EXPECT_ERROR(other.load_state_dict(wrong), "3.bias", "[3]", "[2]");
    wrong.erase("3.bias");
    EXPECT_ERROR(other.load_state_dict(wrong), "3.bias");
    EXPECT_EQ(snapshot(other), before);
    other.load_state_dict(wrong, {.strict = false});
    EXPECT_EQ(snapshot(other), snapshot(model));

    Custom custom;
    custom.register_buffer("a", x);
    EXPECT_ERROR(custom.register_parameter("a", x), "\"a\" already");
    EXPECT_ERROR(custom.register_parameter("a.b", x), "has a dot");
    EXPECT_ERROR(custom.register_parameter("b", astype(x, DType::kInt32)), "floating-point");
    EXPECT_ERROR(nn::Linear(mesh, 0, 2), "at least 1");
    EXPECT_ERROR(model({.positional = {x, x}}), "takes one tensor");
  });
}

TEST_CASE("a complex linear layer does not conjugate", "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Linear layer(mesh, 1, 1, {.dtype = DType::kComplex128});
    assign(layer.weight().detach(), std::complex(1.0, 2.0));
    assign(layer.bias().detach(), std::complex(0.0, 1.0));
    EXPECT_NEAR(
        everywhere(layer(full(ShardSpec(mesh, {1, 1}, {Shard(0)}), std::complex(3.0, 4.0)))),
        {-5, 11});
  });
}

// `in` has the tokens, and then the weight and the bias of the query, key, value and output layers.
Array plain_attention(const Arrays& in, int64_t heads) {
  const Shape& shape = in[0].shape;
  const int64_t per_head = shape[2] / heads;
  const auto through = [&](const Array& x, int layer) {
    Array y(shape);
    for_each_index(shape, [&](const Index& i) {
      y[i] = in[2 + 2 * layer][{i[2]}];
      for (int64_t k = 0; k < shape[2]; ++k)
        y[i] += x[{i[0], i[1], k}] * in[1 + 2 * layer][{i[2], k}];
    });
    return y;
  };
  const Arrays made = {through(in[0], 0), through(in[0], 1), through(in[0], 2)};
  Array mixed(shape);
  for_each_index(shape, [&](const Index& i) {
    Real total = 0;
    for (int64_t key = 0; key <= i[1]; ++key) {
      Real score = 0;
      for (int64_t k = i[2] / per_head * per_head, left = per_head; left > 0; ++k, --left)
        score += made[0][{i[0], i[1], k}] * made[1][{i[0], key, k}];
      const Real weight = exp(score / std::sqrt(per_head));
      total += weight;
      mixed[i] += weight * made[2][{i[0], key, i[2]}];
    }
    mixed[i] = mixed[i] / total;
  });
  return through(mixed, 3);
}

TEST_CASE("multi-head attention matches plain loops", "[ranks]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::MultiheadAttention layer(mesh, 6, 2, {.dtype = DType::kFloat64, .is_causal = true});
    const Tensor x = wavy({2, 5, 6}, 1);
    Arrays in;
    const auto add = [&](const ShardTensor& tensor) {
      std::ranges::copy(values_in(tensor), in.emplace_back(tensor.shape()).values.begin());
    };
    add(replicated(x, mesh));
    for (const nn::NamedTensor& named : layer.parameters()) add(named.tensor);
    Values expected;
    for (const Real& value : plain_attention(in, 2).values) expected.push_back(value.value);
    for (const int dim : {0, 1, 2})
      EXPECT_NEAR(values_in(layer(replicated(x, mesh).redistribute({Shard(dim)}))), expected);
  });
}

TEST_CASE("losses divide by counts over all ranks", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto of = [&](const Values& values) { return along(mesh, values, DType::kFloat64); };
    const ShardTensor x = of({1, 2, 3, 4, 5}).set_requires_grad();
    EXPECT_NEAR(values_in(nn::mse_loss(x, 0)), {11});
    EXPECT_NEAR(values_in(nn::mae_loss(x, of({2, 2, 2, 2, 2}))), {1.4});
    EXPECT_NEAR(values_in(nn::mse_loss(complex(x, x), 0, {.reduce = nn::LossReduction::kSum})),
                {110});
    EXPECT_NEAR(values_in(nn::mse_loss(x, 0, {.mask = of({0, 3, 0, 0, 1})})), {37.0 / 4});
    EXPECT_NEAR(values_in(nn::mae_loss(x, 0, {.mask = x > 9})), {0});

    const ShardTensor gappy = of({0, NAN, NAN, 0, 1});
    const ShardTensor masked = nn::mse_loss(x, gappy, {.mask = ~isnan(gappy)});
    masked.backward();
    EXPECT_NEAR(values_in(masked), {11});
    EXPECT_NEAR(values_in(x.grad()), {2.0 / 3, 0, 0, 8.0 / 3, 8.0 / 3});
    EXPECT_ERROR(nn::mse_loss(x, unsqueeze(x, 1)), "mse_loss", "prediction's shape");
  });
}

TEST_CASE("cross-entropy weighs classes, skips ignored labels and smooths", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const Values scores = wavy({5, 3}, 2).to_vector<double>();
    const Values labels = {2, 0, -100, 1, 2};
    EXPECT_ERROR(
        nn::cross_entropy(zeros(whole(mesh_of_rank(world, 0), {1, 3})), from_vector({7}, {1})),
        "label 7");
    const Values weights = {0.5, 2, 1};
    const double smoothing = 0.1;
    double total = 0;
    const double count = 1 + 0.5 + 2 + 1;
    Values gradient(15);
    for (const int row : {0, 1, 3, 4}) {
      const double all =
          std::exp(scores[3 * row]) + std::exp(scores[3 * row + 1]) + std::exp(scores[3 * row + 2]);
      for (int c = 0; c < 3; ++c) {
        const double share =
            weights[c] * ((c == labels[row] ? 1 - smoothing : 0) + smoothing / 3) / count;
        total -= share * (scores[3 * row + c] - std::log(all));
        for (int k = 0; k < 3; ++k)
          gradient[3 * row + k] += share * (std::exp(scores[3 * row + k]) / all - (k == c ? 1 : 0));
      }
    }
    for (const int dim : {0, 1}) {
      const ShardTensor logits =
          sharded(scores, ShardSpec(mesh, {5, 3}, {Shard(dim)}), DType::kFloat64)
              .set_requires_grad();
      const ShardTensor loss =
          nn::cross_entropy(logits, along(mesh, labels, DType::kInt64),
                            {.weight = from_vector(weights, {3}), .label_smoothing = smoothing});
      loss.backward();
      EXPECT_NEAR(values_in(loss), {total});
      EXPECT_NEAR(values_in(logits.grad()), gradient);
      EXPECT_NEAR(values_in(nn::cross_entropy(logits * 0, softmax(logits, 1))), {std::log(3)});
      EXPECT_ERROR(nn::cross_entropy(logits, along(mesh, {0, 0, 0, 0, 3}, DType::kInt64)),
                   "cross_entropy", "3");
    }
  });
}

TEST_CASE("a multivariate normal has the textbook's density, divergence and moments",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto of = [&](const Values& values, const Shape& shape) {
      return replicated(from_vector(values, shape), mesh);
    };
    // The covariance's determinant is 8, and its inverse is [3, -2; -2, 4] / 8.
    const nn::MultivariateNormal normal(of({1, -1}, {2}), of({4, 2, 2, 3}, {2, 2}));
    EXPECT(normal.parameters().empty() && normal.buffers().size() == 3);
    const double peak = -std::log(2 * std::numbers::pi) - std::log(8) / 2;
    EXPECT_NEAR(values_in(normal.log_prob(of({1, -1, 2, 1}, {2, 2}).redistribute({Shard(0)}))),
                {peak, peak - 11.0 / 16});
    // The other distribution has the covariance [1, 1; 1, 5], whose determinant is 4.
    EXPECT_NEAR(values_in(normal.kl_divergence_of(of({2, 1}, {2}), of({1, 0, 1, 2}, {2, 2}))),
                {(19.0 / 8 + 11.0 / 8 - 2 + std::log(2)) / 2});
    const ShardTensor draws =
        normal.sample(ShardSpec(mesh, {20000, 2}, {Shard(0)})) - normal.mean();
    record_near(values_in(matmul(transpose(draws), draws) / 20000), {4, 2, 2, 3}, 0.06, __FILE__,
                __LINE__);
    EXPECT_ERROR(nn::MultivariateNormal(normal.mean(), of({1, 2, 2, 1}, {2, 2})),
                 "positive definite");
  });
}

}  // namespace
}  // namespace shardtensor::test
