// The texts here are NumPy's. tests/shardtensor/io/printing_test.py compares many more.

#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

constexpr const char* kPrintedRamp =
    "[[    0.     1.     2. ...   197.   198.   199.]\n"
    " [  200.   201.   202. ...   397.   398.   399.]\n"
    " [  400.   401.   402. ...   597.   598.   599.]\n"
    " ...\n"
    " [19400. 19401. 19402. ... 19597. 19598. 19599.]\n"
    " [19600. 19601. 19602. ... 19797. 19798. 19799.]\n"
    " [19800. 19801. 19802. ... 19997. 19998. 19999.]]";

ShardTensor ramp_to_print(const ShardSpec& spec) {
  return from_function<double>(spec, [](const Shape& i) { return 200 * i[0] + i[1]; });
}

TEST_CASE("array2string sends only the edges, from any layout", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh grid(world, {2, 2}, {.names = {"x", "y"}, .backend = backend()});
    const Shape shape = {100, 200};
    const PrintOptions options = {.suppress_small = true};
    for (const ShardSpec& spec : {
             ShardSpec(grid, shape, {Shard(0), Shard(1)}),
             ShardSpec(grid, shape, {Shard(1), Shard(1)}, {{}, {2, 0, 197, 1}}),
             ShardSpec(grid, shape, {Shard(0), Shard(0)}, {{4, 90, 4, 2}, {}}),
             ShardSpec(grid, shape, {Partial(), Shard(0)}),
             ShardSpec(grid, shape, {Replicate(), Partial(ReduceOp::kMax)}),
             ShardSpec(grid["y"], shape, {Shard(1)}),
         }) {
      set_context(to_string(spec));
      const ShardTensor x = ramp_to_print(spec);
      std::string text;
      EXPECT(received_in(world, [&] { text = array2string(x, options); }) <= 2 * 6 * 6 * 8);
      EXPECT_EQ(text, kPrintedRamp);
    }
    const ShardTensor x = ramp_to_print(ShardSpec(grid, shape, {Shard(0), Shard(1)}));
    EXPECT_EQ(array2string(with_halo(x, {.width = {2, 2}}), options), kPrintedRamp);
    EXPECT_EQ(array2string(transpose(transpose(x) + 0), options), kPrintedRamp);
    EXPECT_EQ(array2string(x.full_tensor(), options), kPrintedRamp);
    EXPECT_EQ(array2string(sum(x, 1), {.threshold = 5, .edge_items = 1}),
              "[  19900. ... 3979900.]");
    EXPECT_EQ(array2string(sum(x), {.precision = 2}), "2.e+08");
  });
}

TEST_CASE("array2string describes a tensor whose values this rank cannot have",
          "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh two = DeviceMesh::from_ranks(world, {2}, {2, 1}, on_backend());
    const ShardTensor x = along(two, {1, 2.5, -3}, DType::kBFloat16);
    EXPECT_EQ(array2string(x), world.rank() == 0 ? to_string(x) : "[ 1.   2.5 -3. ]");
    EXPECT_EQ(array2string(ShardTensor()), to_string(ShardTensor()));
    EXPECT_EQ(array2string(Tensor()), to_string(Tensor()));
    EXPECT_ERROR(array2string(x, {.edge_items = 0}), "array2string", "0 edge items");
    EXPECT_ERROR(array2string(x, {.precision = -1}), "precision of -1");
  });
}

TEST_CASE("array2string works amid compile and gradients, and << stays local", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {1, 2}).set_requires_grad();
    std::string text;
    const auto square = compile([&](const ShardTensor& u) {
      const ShardTensor result = u * u;
      text = array2string(result);
      return result;
    });
    sum(square(x)).backward();
    EXPECT_EQ(text, "[1. 4.]");
    EXPECT_EQ(array2string(x.grad()), "[2. 4.]");
    std::ostringstream described;
    if (world.rank() == 0) described << x;
    EXPECT_EQ(described.str(), world.rank() == 0 ? to_string(x) : "");
    EXPECT_EQ(array2string(x, {.edge_items = INT64_MAX}), "[1. 2.]");
  });
}

}  // namespace
}  // namespace shardtensor::test
