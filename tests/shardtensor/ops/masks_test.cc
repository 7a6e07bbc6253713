// What a mask hides has no effect on results or gradients, even if it is NaN.

#include <cmath>
#include <numeric>

#include "tests/support/exact.h"

namespace shardtensor::test {
namespace {

ShardTensor tokens_of(const DeviceMesh& mesh, const Values& values, int64_t width = 1) {
  const ShardSpec spec(mesh, {std::ssize(values) / width, width}, {Shard(0)});
  return sharded(values, spec, DType::kFloat64).set_requires_grad(true);
}

// Returns the mask as bools, or as values to add to the scores.
ShardTensor attention_mask(const DeviceMesh& mesh, Values sees, const Shape& shape, bool is_added) {
  for (double& each : sees) each = is_added ? std::log(each) : each;
  return sharded(sees, ShardSpec(mesh, shape, {Replicate()}),
                 is_added ? DType::kFloat64 : DType::kBool);
}

TEST_CASE("a hidden key or value has no effect on attention, whatever it holds",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const bool is_added : {false, true}) {
      for (const auto& [key, value] : {std::pair<double, double>(NAN, 5),
                                       {2, NAN},
                                       {HUGE_VAL, -HUGE_VAL},
                                       {1.7e308, 1.7e308}}) {
        set_context(std::to_string(key) + " and " + std::to_string(value));
        const ShardTensor q = tokens_of(mesh, {0});
        const ShardTensor k = tokens_of(mesh, {0, 1, key, 3});
        const ShardTensor v = tokens_of(mesh, {1, 2, value, 6});
        const ShardTensor y = scaled_dot_product_attention(
            q, k, v, {.mask = attention_mask(mesh, {1, 1, 0, 1}, {1, 4}, is_added)});
        EXPECT_ULPS(y, {3}, 2);
        (6 * y).backward();
        EXPECT_ULPS(q.grad() / 6, {8.0 / 3}, 4);
        EXPECT_ULPS(k.grad(), {0, 0, 0, 0}, 0);
        EXPECT_ULPS(v.grad(), {2, 2, 0, 2}, 2);
      }
    }
  });
}

TEST_CASE("with few queries, a hidden NaN value has no effect either", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Values values(600, 4);
    Values sees(600, 1);
    for (const int hidden : {0, 299, 599}) {
      values[hidden] = NAN;
      sees[hidden] = 0;
    }
    values[1] += 597;
    const ShardTensor y = scaled_dot_product_attention(
        tokens_of(mesh, {0}), tokens_of(mesh, Values(600, 1)), tokens_of(mesh, values),
        {.mask = attention_mask(mesh, sees, {600}, /*is_added=*/false)});
    EXPECT_ULPS(y, {5}, 2);
  });
}

TEST_CASE("in causal attention, NaN and infinity reach only the queries that see them",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor q = tokens_of(mesh, {0, 0, 0, 0, 0});
    const ShardTensor v =
        tokens_of(mesh, {1, 2, 3, 4, HUGE_VAL, -HUGE_VAL, 5, HUGE_VAL, NAN, 6}, 2);
    const ShardTensor y =
        scaled_dot_product_attention(q, tokens_of(mesh, {0, 1, 2, 3, 4}), v, {.is_causal = true});
    EXPECT_ULPS(y, {1, 2, 2, 3, HUGE_VAL, -HUGE_VAL, HUGE_VAL, NAN, NAN, NAN}, 2);
    sum(y).backward();
    // The second query's gradient is the covariance of the keys 0 and 1 with the sums 3 and 7.
    EXPECT_ULPS(q.grad(), {0, 1, NAN, NAN, NAN}, 2);
  });
}

TEST_CASE("a NaN query or gradient does not reach the keys that it cannot see",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const bool is_added : {false, true}) {
      for (const auto& [query, gradient] : {std::pair<double, double>(NAN, 1), {1, NAN}}) {
        // The first query sees two keys, the second sees the third, and the last sees none.
        const ShardTensor mask =
            attention_mask(mesh, {1, 1, 0, 0, 0, 1, 0, 0, 0}, {3, 3}, is_added);
        const ShardTensor q = tokens_of(mesh, {2, query, NAN});
        const ShardTensor k = tokens_of(mesh, {1, 1, 5});
        const ShardTensor v = tokens_of(mesh, {1, 3, 7});
        const ShardTensor y = scaled_dot_product_attention(q, k, v, {.mask = mask});
        EXPECT_ULPS(y, {2, 7 * query, 0}, 2);
        y.backward(tokens_of(mesh, {1, gradient, NAN}));
        EXPECT_ULPS(q.grad(), {0, NAN, 0}, 0);
        EXPECT_ULPS(k.grad(), {-1, 1, NAN}, 2);
        EXPECT_ULPS(v.grad(), {0.5, 0.5, NAN}, 2);
      }
    }
  });
}

TEST_CASE("a hidden NaN token does not reach the weights of MultiheadAttention",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto gradients = [&](double hidden, bool is_added) {
      manual_seed(world, 1);
      nn::MultiheadAttention attention(mesh, 2, 2, {.dtype = DType::kFloat64});
      const ShardTensor mask = attention_mask(mesh, {1, 0, 1, 0, 0, 0}, {2, 3}, is_added);
      const nn::Arguments arguments = {
          {tokens_of(mesh, {1, 2, hidden, 3}, 2), tokens_of(mesh, {1, -1, 2, hidden, 0.5, 3}, 2)},
          {{"mask", mask}}};
      sum(attention(arguments).tensor()).backward();
      Values all;
      for (const auto& parameter : attention.parameters())
        std::ranges::copy(values_in(parameter.tensor.grad()), std::back_inserter(all));
      return all;
    };
    for (const bool is_added : {false, true})
      EXPECT_EQ(gradients(NAN, is_added), gradients(7, is_added));
  });
}

TEST_CASE("losses ignore NaN behind a mask, in their gradients too", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor mask = along(mesh, {1, 0, 3, 0});
    const ShardTensor target = along(mesh, {0, 0, 0, NAN});
    const ShardTensor x = along(mesh, {2, NAN, -4, HUGE_VAL}).set_requires_grad(true);
    const ShardTensor loss =
        nn::mse_loss(x, target, {.mask = mask}) + nn::mae_loss(x, target, {.mask = mask});
    EXPECT_EQ(values_in(loss), {13 + 3.5});
    loss.backward();
    EXPECT_EQ(values_in(x.grad()), {1 + 0.25, 0, -6 - 0.75, 0});

    const ShardTensor logits = tokens_of(mesh, {0, 0, NAN, 1, 1, NAN}, 2);
    const ShardTensor entropy = nn::cross_entropy(logits, along(mesh, {1, 0, -100}, DType::kInt64),
                                                  {.mask = along(mesh, {2, 0, 1})});
    EXPECT_ULPS(entropy, {std::log(2)}, 2);
    entropy.backward();
    EXPECT_ULPS(logits.grad(), {0.5, -0.5, 0, 0, 0, 0}, 2);
  });
}

TEST_CASE("the weights of a mask get their gradient", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor mask = along(mesh, {1, 3}).set_requires_grad(true);
    // The loss is 13, and each weight's gradient is its own term less that, over their total.
    nn::mse_loss(along(mesh, {2, -4}), 0, {.mask = mask}).backward();
    EXPECT_EQ(values_in(mask.grad()), {(4 - 13) / 4.0, (16 - 13) / 4.0});
  });
}

TEST_CASE("a negative or NaN weight in a loss is an error on every rank", "[ranks][devices]") {
  on_any_ranks([](World& world) {
    // On the second mesh, the last rank is not a member.
    for (const int64_t members : {world.size(), std::max(world.size() - 1, 1)}) {
      std::vector<int> ranks(members);
      std::iota(ranks.begin(), ranks.end(), 0);
      const DeviceMesh mesh = DeviceMesh::from_ranks(world, {members}, ranks, on_backend());
      const ShardTensor x = along(mesh, {1, 2, 3, 4});
      const ShardTensor mask = along(mesh, {1, 1, 1, -3});
      EXPECT_ERROR(nn::mse_loss(x, 0, {.mask = mask}), "mse_loss", "mask", "-3", "0 or more");
      EXPECT_ERROR(
          nn::mae_loss(x, 0,
                       {.mask = astype(mask, DType::kInt8), .reduce = nn::LossReduction::kNone}),
          "mae_loss", "-3");
      EXPECT_ERROR(nn::mse_loss(x, 0, {.mask = along(mesh, {1, NAN, 1, 1})}), "mse_loss", "nan");
      const ShardTensor logits = zeros(ShardSpec(mesh, {4, 4}, {Shard(0)}), DType::kFloat32);
      const ShardTensor labels = along(mesh, {0, 1, 2, 3}, DType::kInt64);
      EXPECT_ERROR(nn::cross_entropy(logits, labels, {.mask = mask}), "cross_entropy", "mask",
                   "-3");
      EXPECT_ERROR(nn::cross_entropy(logits, labels, {.weight = mask}), "cross_entropy", "classes",
                   "-3");

      // The mesh is still usable, and -0 is a weight like 0.
      const ShardTensor loss = nn::mse_loss(x, 0, {.mask = along(mesh, {1, -0.0, 1, 0})});
      if (mesh.is_member()) EXPECT_EQ(values_in(loss), {5});
    }
  });
}

TEST_CASE("a class of weight 0 hides NaN logits from the gradient", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor logits =
        sharded({NAN, 0, 0, 0}, ShardSpec(mesh, {2, 2}, {Shard(1)})).set_requires_grad();
    nn::cross_entropy(logits, along(mesh, {0, 1}, DType::kInt64), {.weight = along(mesh, {0, 1})})
        .backward();
    EXPECT_ULPS(logits.grad(), {0, 0, 0.5, -0.5}, 2);
  });
}

}  // namespace
}  // namespace shardtensor::test
