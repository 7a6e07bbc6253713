// These tests check that operators move a tensor once, and never use a copy that is out of date.

#include <array>

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// Returns a `Partial` vector in which each element is the number of ranks times `term`.
ShardTensor pending_total(const DeviceMesh& mesh, int64_t length, double term) {
  return sum(full(ShardSpec(mesh, {mesh.shape()[0], length}, {Shard(0)}), term), 0);
}

TEST_CASE("a tensor that was reduced or gathered is not moved for its next use",
          "[ranks][devices]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const int64_t length = 3 << 16;
    const double ranks = world.size();
    const ShardTensor other = pending_total(mesh, length, 2);
    const int64_t once = received_in(world, [&] { relu(other); });
    EXPECT(once > 0);

    const ShardTensor p = pending_total(mesh, length, 1);
    ShardTensor squares;
    ShardTensor halves;
    EXPECT_EQ(received_in(world, [&] { squares = p * p; }), once);
    EXPECT_EQ(received_in(world, [&] { halves = p / 2; }), 0);
    EXPECT_EQ(values_in(squares), Values(length, ranks * ranks));
    EXPECT_EQ(values_in(halves), Values(length, ranks / 2));
    // What an operator returns is never the kept copy.
    assign(real(relu(p)) + 0, 7);
    assign(astype(p, DType::kFloat32), 7);
    EXPECT_EQ(values_in(abs(p)), Values(length, ranks));

    const ShardTensor rows = full(ShardSpec(mesh, {512, 256}, {Shard(0)}), 1.0);
    const ShardTensor wide = full(ShardSpec(mesh, {256, 1026}, {Shard(1)}), 0.5);
    ShardTensor product;
    EXPECT(received_in(world, [&] { matmul(rows, wide); }) > 0);
    EXPECT_EQ(received_in(world, [&] { product = matmul(rows, wide); }), 0);
    EXPECT_EQ(values_in(product), Values(512 * 1026, 128));

    // `linear` uses its weight through a temporary view.
    const ShardTensor tall = full(ShardSpec(mesh, {2048, 256}, {Shard(0)}), 1.0);
    EXPECT(received_in(world, [&] { linear(tall, rows); }) > 0);
    EXPECT_EQ(received_in(world, [&] { product = linear(tall, rows); }), 0);
    EXPECT_EQ(values_in(product), Values(2048 * 512, 256));
  });
}

TEST_CASE("a kept copy is not used after a write by all ranks or by one", "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const int64_t length = 256;
    const double ranks = world.size();
    const bool is_writer = world.rank() == 1;
    const ShardTensor p = pending_total(mesh, length, 1);
    const auto expect_total = [&](double total) {
      EXPECT_EQ(values_in(abs(p)), Values(length, total));
    };
    expect_total(ranks);
    assign(slice(p, 0, 0, length), 5);
    expect_total(5);
    if (is_writer) p.local().fill(2);
    expect_total(7);
    double* pointer = is_writer ? p.local().data<double>() : nullptr;
    expect_total(7);
    if (is_writer) std::fill_n(pointer, length, 4);
    expect_total(9);

    // These tensors have one lineage, and only one rank gives the second another shard.
    const Tensor ones = full(ShardSpec(mesh, {length}, {Replicate()}), 1.0).local();
    const ShardSpec terms(mesh, {length}, {Partial()});
    const ShardTensor first = clone(from_local(ones, terms));
    const ShardTensor second = clone(from_local(is_writer ? p.local() : ones, terms));
    EXPECT_EQ(values_in(abs(first)), Values(length, ranks));
    EXPECT_EQ(values_in(abs(second)), Values(length, ranks + 3));
  });
}

TEST_CASE("a mesh keeps copies of only its last four tensors", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    std::vector<ShardTensor> totals;
    for (int term = 0; term < 5; ++term) relu(totals.emplace_back(pending_total(mesh, 256, term)));
    EXPECT_EQ(received_in(world, [&] { relu(totals[1]); }), 0);
    EXPECT(received_in(world, [&] { relu(totals[0]); }) > 0);
  });
}

TEST_CASE("a tensor-parallel block sends one all-reduce each way with no hand-placed move",
          "[ranks]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const int64_t width = 96;
    const auto leaf = [&](const Shape& shape, Placement placement) {
      return normal(ShardSpec(mesh, shape, {placement})).set_requires_grad();
    };
    const auto traffic_of = [&](const std::function<void()>& fn) {
      const Traffic before = world.traffic();
      fn();
      const Traffic after = world.traffic();
      return std::vector{after.messages_sent - before.messages_sent,
                         after.bytes_sent - before.bytes_sent};
    };
    const ShardTensor gain = leaf({width}, Replicate());
    const ShardTensor bias = leaf({width}, Replicate());
    const ShardTensor output = leaf({width, width}, Shard(1));
    const std::array inputs = {leaf({width, width}, Shard(0)), leaf({width, width}, Shard(0)),
                               leaf({width, width}, Shard(0))};
    for (const int64_t tokens : {1, 128}) {
      set_context(std::to_string(tokens) + " tokens");
      const ShardTensor x = leaf({1, tokens, width}, Replicate());
      const ShardTensor terms = zeros(ShardSpec(mesh, x.shape(), {Partial()}), DType::kFloat64);
      const auto all_reduce = traffic_of([&] { terms.redistribute({Replicate()}); });
      const auto block = [&] {
        const ShardTensor h = layer_norm(x, {width}, {.weight = gain, .bias = bias});
        const auto heads = [&](int index) {
          return transpose(reshape(linear(h, inputs[index]), {1, tokens, 6, width / 6}), 1, 2);
        };
        const ShardTensor mixed = scaled_dot_product_attention(heads(0), heads(1), heads(2));
        return x + linear(gelu(reshape(transpose(mixed, 1, 2), x.shape())), output, bias);
      };
      ShardTensor y;
      EXPECT_EQ(traffic_of([&] { y = block(); }), all_reduce);
      EXPECT(y.placements()[0].is_replicate());
      EXPECT_EQ(traffic_of([&] { sum(y * y).backward(); }), all_reduce);
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
