#include <cmath>

#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

struct Rule {
  std::function<std::unique_ptr<nn::Optimizer>(const nn::NamedTensors&)> make;
  // This returns the new weight at step t, from PyTorch's description of the algorithm.
  std::function<double(double weight, double gradient, double& first, double& second, int t)> plain;
};

Rule sgd_rule(const nn::SgdOptions& o) {
  return {
      [=](const nn::NamedTensors& parameters) { return std::make_unique<nn::Sgd>(parameters, o); },
      [=](double weight, double gradient, double& buffer, double&, int t) {
        gradient += o.weight_decay * weight;
        buffer = t == 1 ? gradient : o.momentum * buffer + (1 - o.dampening) * gradient;
        return weight - o.learning_rate * (o.nesterov ? gradient + o.momentum * buffer : buffer);
      }};
}

Rule adam_rule(bool is_decoupled) {
  return {
      [=](const nn::NamedTensors& parameters) -> std::unique_ptr<nn::Optimizer> {
        if (is_decoupled)
          return std::make_unique<nn::AdamW>(parameters,
                                             nn::AdamWOptions{0.1, 0.8, 0.9, 0.01, 0.3});
        return std::make_unique<nn::Adam>(parameters, nn::AdamOptions{0.1, 0.8, 0.9, 0.01, 0.3});
      },
      [=](double weight, double gradient, double& m, double& v, int t) {
        if (is_decoupled) {
          weight -= 0.1 * 0.3 * weight;
        } else {
          gradient += 0.3 * weight;
        }
        m = 0.8 * m + 0.2 * gradient;
        v = 0.9 * v + 0.1 * gradient * gradient;
        return weight -
               0.1 * m / (1 - std::pow(0.8, t)) / (std::sqrt(v / (1 - std::pow(0.9, t))) + 0.01);
      }};
}

void check_rule(const DeviceMesh& mesh, const Rule& rule, DType dtype, double tolerance) {
  constexpr int64_t kCount = 37;
  const int64_t reals = internal::is_complex(dtype) ? 2 * kCount : kCount;
  const auto made = [&](int seed) {
    const ShardTensor parts = replicated(wavy({2, kCount}, seed), mesh);
    return astype(complex(select(parts, 0, 0), select(parts, 0, 1)), dtype)
        .redistribute({Shard(0)});
  };
  const ShardTensor weight = made(0).set_requires_grad();
  std::unique_ptr<nn::Optimizer> optimizer = rule.make({{"w", weight}});
  Values expected = everywhere(weight);
  Values first(reals);
  Values second(reals);
  for (int t = 1; t <= 4; ++t) {
    const Values gradient = everywhere(made(t));
    for (int64_t i = 0; i < reals; ++i)
      expected[i] = rule.plain(expected[i], gradient[i], first[i], second[i], t);
    optimizer->zero_grad();
    optimizer->step();
    (weight * 1).backward(made(t));
    optimizer->step();
    if (t != 2) continue;
    const nn::StateDict saved = optimizer->state_dict();
    optimizer = rule.make({{"w", weight}});
    optimizer->set_learning_rate(5);
    optimizer->load_state_dict(saved);
  }
  record_near(everywhere(weight), expected, tolerance, __FILE__, __LINE__);
}

TEST_CASE("optimisers follow their formulas, and resume from their state", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const Rule& rule :
         {sgd_rule({0.1}), sgd_rule({0.1, 0.9, 0.2, 0.3}), sgd_rule({0.1, 0.9, 0, 0.3, true}),
          adam_rule(false), adam_rule(true)}) {
      check_rule(mesh, rule, DType::kFloat64, 1e-13);
      check_rule(mesh, rule, DType::kComplex128, 1e-13);
      check_rule(mesh, rule, DType::kComplex64, 1e-5);
      check_rule(mesh, rule, DType::kFloat16, 3e-3);
    }
    const ShardTensor weight = along(mesh, {1, 2}).set_requires_grad();
    EXPECT_ERROR(nn::Adam({}), "no parameters");
    EXPECT_ERROR(nn::Adam({{"a", weight}, {"b", weight}}), "\"b\" repeats");
    EXPECT_ERROR(nn::Adam({{"a", weight * 2}}), "computed from");
    EXPECT_ERROR(nn::Adam({{"a", weight}}, {.beta2 = 1}), "beta2", "below 1");
    EXPECT_ERROR(nn::Sgd({{"a", weight}}, {.learning_rate = -1}), "learning rate");

    const ShardTensor loss = sum(weight * weight);
    loss.backward({.retain_graph = true});
    nn::Sgd({{"a", weight}}).step();
    EXPECT_ERROR(loss.backward(), "backward");
  });
}

// Takes steps of -1/4096 each, any one of which is too small to change a half near 1.
void take_small_steps(nn::Optimizer& optimizer, const ShardTensor& weight, int steps) {
  for (; steps > 0; --steps) {
    optimizer.zero_grad();
    weight.backward(full(weight.spec(), -1, weight.dtype()));
    optimizer.step();
  }
}

TEST_CASE("master weights keep small steps, and follow the program's writes", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      const auto ones = [&] { return along(mesh, Values(37, 1), dtype).set_requires_grad(); };
      const ShardTensor plain = ones();
      nn::Sgd without({{"w", plain}}, {.learning_rate = 0x1p-12, .master_weights = false});
      take_small_steps(without, plain, 32);
      EXPECT_EQ(values_in(plain), Values(37, 1));
      EXPECT(!without.state_dict().contains("w.master_weight"));

      // With a constant gradient, Adam steps by its learning rate.
      const ShardTensor weight = ones();
      const nn::AdamOptions options = {.learning_rate = 0x1p-12, .beta1 = 0, .beta2 = 0, .eps = 0};
      nn::Adam adam({{"w", weight}}, options);
      take_small_steps(adam, weight, 33);
      EXPECT_EQ(values_in(weight), Values(37, 1 + 0x1p-7));
      {
        const no_grad guard;
        assign(slice(weight, 0, 0, 1), 3);
      }
      take_small_steps(adam, weight, 1);
      {
        const no_grad guard;
        assign(slice(weight, 0, 1, 2), -2);
      }
      Values masters(37, 1 + 34 * 0x1p-12);
      masters[0] = 3 + 0x1p-12;
      masters[1] = -2;
      nn::StateDict saved = adam.state_dict();
      EXPECT_EQ(values_in(saved.at("w.master_weight")), masters);

      // The state may be loaded on other ranks, and before the parameter is.
      const DeviceMesh last = mesh_of_rank(world, world.size() - 1);
      const ShardTensor resumed = zeros(whole(last, {37}), dtype).set_requires_grad();
      nn::Adam second({{"w", resumed}}, options);
      second.load_state_dict(saved);
      {
        const no_grad guard;
        assign(resumed, weight.redistribute(resumed.spec()));
      }
      take_small_steps(second, resumed, 1);
      for (double& master : masters) master += 0x1p-12;
      EXPECT_EQ(everywhere(second.state_dict().at("w.master_weight")), masters);

      saved.erase("w.master_weight");
      second.load_state_dict(saved);
      EXPECT_EQ(everywhere(second.state_dict().at("w.master_weight")), everywhere(resumed));
    }
  });
}

TEST_CASE("a GradScaler saves small gradients, and skips overflows on all ranks",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor weight = along(mesh, {0, 0}, DType::kFloat16).set_requires_grad();
    nn::Sgd sgd({{"w", weight}}, {.learning_rate = 0x1p20});
    nn::GradScaler scaler({.initial_factor = 0x1p11, .growth_interval = 2});
    const auto step = [&](const Values& gradient) {
      sgd.zero_grad();
      scaler.scale(sum(weight * along(mesh, gradient))).backward();
      const bool has_stepped = scaler.step(sgd);
      EXPECT_ERROR(scaler.step(sgd), "GradScaler::step", "update()");
      scaler.update();
      return has_stepped;
    };
    EXPECT(!step({0x1p-30, 32}));
    EXPECT(!step({NAN, 0x1p-30}));
    EXPECT_EQ(values_in(weight), {0, 0});
    EXPECT_EQ(scaler.factor(), 0x1p9);
    // float16 would round these gradients to 0.
    EXPECT(step({0x1p-30, -0x1p-29}));
    EXPECT(step({0x1p-30, -0x1p-29}));
    EXPECT_EQ(values_in(weight), {-0x1p-9, 0x1p-8});
    EXPECT_EQ(scaler.factor(), 0x1p10);
    EXPECT_ERROR(scaler.update(), "call step first");
    EXPECT_ERROR(nn::GradScaler({.initial_factor = 0}), "GradScaler", "initial factor");
  });
}

TEST_CASE("clipping counts each element once, wherever it is", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const std::vector<ShardTensor> gradients = {
        along(mesh, {1, -2}, DType::kFloat64),
        replicated(from_vector({std::complex(2.0, 4.0)}, {1}), mesh),
        replicated(from_vector({12.0}, {}), mesh_of_rank(world, world.size() - 1))};
    nn::NamedTensors parameters = {{"unused", along(mesh, {7}).set_requires_grad()}};
    for (const ShardTensor& gradient : gradients) {
      parameters.push_back({"", clone(gradient).set_requires_grad()});
      (parameters.back().tensor * 1).backward(gradient);
    }
    EXPECT_NEAR({nn::clip_grad_norm(parameters, 20, {.ord = HUGE_VAL})}, {12});
    EXPECT_NEAR({nn::clip_grad_norm(parameters, 1)}, {13});
    const double scale = 1 / (13 + 1e-6);
    EXPECT_NEAR(everywhere(parameters[1].tensor.grad()), {scale, -2 * scale});
    EXPECT_NEAR(everywhere(parameters[2].tensor.grad()), {2 * scale, 4 * scale});
    EXPECT_NEAR(everywhere(parameters[3].tensor.grad()), {12 * scale});
  });
}

TEST_CASE("schedules give their rates") {
  const auto rates = [](const nn::Schedule& schedule) {
    return Values{schedule(0), schedule(1), schedule(2), schedule(3), schedule(4), schedule(9)};
  };
  EXPECT_NEAR(rates(nn::exponential_schedule(8, 0.5, 2)), {8, 8, 4, 4, 2, 0.5});
  EXPECT_NEAR(rates(nn::linear_schedule(9, 4, 1)), {9, 7, 5, 3, 1, 1});
  EXPECT_NEAR(rates(nn::cosine_schedule(4, 3)), {4, 3, 1, 0, 0, 0});
  EXPECT_NEAR(rates(nn::with_warm_up(3, nn::constant_schedule(8))), {2, 4, 6, 8, 8, 8});
  EXPECT_ERROR(nn::cosine_schedule(1, 0), "cosine_schedule");
}

}  // namespace
}  // namespace shardtensor::test
