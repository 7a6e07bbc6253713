#include <complex>

#include "tests/support/gpus.h"
#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

// Returns the cell that a position repeats, or -1 for a constant.
int64_t cell_at(int64_t position, int64_t extent, Edge::Kind edge) {
  while (position < 0 || position >= extent) {
    if (edge == Edge::Kind::kConstant) return -1;
    if (edge == Edge::Kind::kReplicate || extent == 1) return position < 0 ? 0 : extent - 1;
    if (edge == Edge::Kind::kPeriodic) position += position < 0 ? extent : -extent;
    if (edge == Edge::Kind::kReflect)
      position = position < 0 ? -position : 2 * (extent - 1) - position;
  }
  return position;
}

// The options have an entry for every dimension.
Array plain_conv(const Arrays& in, const ConvTransposeOptions& options, bool is_transposed) {
  const Array& x = in[0];
  const Array& w = in[1];
  const int dims = x.shape.size() - 2;
  Shape shape = x.shape;
  shape[1] = is_transposed ? w.shape[1] * options.groups : w.shape[0];
  for (int d = 0; d < dims; ++d) {
    const int64_t reach = (w.shape[d + 2] - 1) * options.dilation[d] - options.padding[d].before -
                          options.padding[d].after;
    shape[d + 2] = is_transposed ? (x.shape[d + 2] - 1) * options.stride[d] + reach + 1 +
                                       options.output_padding[d]
                                 : (x.shape[d + 2] - reach - 1) / options.stride[d] + 1;
  }
  Array y(shape);
  if (in.size() > 2) for_each_index(shape, [&](const Index& i) { y[i] = in[2][{i[1]}]; });
  const Shape& wide = is_transposed ? shape : x.shape;
  Shape taps = w.shape;
  taps[0] = 1;
  for_each_index(is_transposed ? x.shape : shape, [&](const Index& window) {
    Index cell = window;
    for_each_index(taps, [&](Index tap) {
      tap[0] = window[1];
      cell[1] = window[1] / (w.shape[0] / options.groups) * w.shape[1] + tap[1];
      bool is_inside = true;
      for (int d = 0; d < dims; ++d) {
        cell[d + 2] = cell_at(window[d + 2] * options.stride[d] - options.padding[d].before +
                                  tap[d + 2] * options.dilation[d],
                              wide[d + 2], options.edge.kind);
        is_inside = is_inside && cell[d + 2] >= 0;
      }
      if (!is_transposed)
        y[window] += w[tap] * (is_inside ? x[cell] : options.edge.value.to<double>(""));
      if (is_transposed && is_inside) y[cell] += w[tap] * x[window];
    });
  });
  return y;
}

Trial conv_trial(const ConvTransposeOptions& options, bool is_transposed = false) {
  return {[=](const Tensors& in) {
            const ShardTensor bias = in.size() > 2 ? in[2] : ShardTensor();
            if (is_transposed) return conv_transpose(in[0], in[1], bias, options);
            return conv(
                in[0], in[1], bias,
                {options.stride, options.padding, options.dilation, options.groups, options.edge});
          },
          [=](const Arrays& in) { return plain_conv(in, options, is_transposed); }};
}

void try_random_conv(Sweep& sweep) {
  Random& random = sweep.random;
  const bool is_transposed = random.chance(40);
  const int dims = random.between(1, 3);
  ConvTransposeOptions options = {
      .groups = random.pick<int>({1, 1, 2, 3}),
      .edge = random.pick<Edge>(
          {Constant(), Constant(is_transposed ? 0 : 0.5), Periodic(), Reflect(), ReplicateEdge()})};
  const int per_group = random.between(1, 2);
  Shape x = {random.between(1, 4 - dims), options.groups * per_group};
  Shape w = {options.groups * random.between(1, 2), per_group};
  if (is_transposed) w = {x[1], random.between(1, 2)};
  while (x.size() < dims + 2) {
    const int taps = random.between(1, 6 - dims);
    const int stride = random.between(1, 3);
    const int dilation = random.pick<int>({1, 1, 2, 3});
    const int extent = random.between(1, 18 / dims);
    const Sides<int64_t> padding = {random.between(0, 4), random.between(0, 4)};
    const int64_t reach = (taps - 1) * dilation - padding.before - padding.after;
    if (is_transposed ? (extent - 1) * stride + reach < 0 : reach >= extent) continue;
    x.push_back(extent);
    w.push_back(taps);
    options.stride.push_back(stride);
    options.dilation.push_back(dilation);
    options.padding.push_back(padding);
    options.output_padding.push_back(random.between(0, std::max(stride, dilation) - 1));
  }
  std::vector shapes = {x, w};
  if (random.chance(50)) shapes.push_back({is_transposed ? w[1] * options.groups : w[0]});
  sweep.expect_match(conv_trial(options, is_transposed), shapes);
}

TEST_CASE("convolutions and their gradients match plain loops", "[ranks][devices]") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    Sweep sweep(world, 1);
    sweep.repeat(40, [&] { try_random_conv(sweep); });
  });
}

TEST_CASE("strided convolutions on uneven cuts, and halos wider than a shard", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4}, on_backend());
    Random random(2);
    const auto check = [&](const std::vector<int64_t>& cuts, int taps, int stride, int padding,
                           int dilation) {
      const std::vector specs = {ShardSpec(mesh, {1, 2, 16}, {Shard(2)}, {{}, {}, cuts}),
                                 ShardSpec(mesh, {2, 2, taps}, {Replicate()})};
      for (const Edge& edge : {Constant(), Periodic()}) {
        for (const bool is_transposed : {false, true})
          expect_match(conv_trial({{stride}, {padding}, {dilation}, 1, edge, {0}}, is_transposed),
                       specs, DType::kFloat32, random);
      }
    };
    check({5, 3, 4, 4}, 3, 2, 1, 1);
    check({5, 3, 4, 4}, 3, 2, 0, 1);
    check({4, 4, 4, 4}, 3, 2, 0, 1);
    check({5, 3, 4, 4}, 2, 2, 0, 1);
    check({7, 1, 0, 8}, 5, 1, 6, 3);
  });
}

TEST_CASE("an even kernel with a stride and padding reads across a cut", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x = sharded({1, 2, 3, 4, 5, 6, 7}, ShardSpec(mesh, {1, 7}, {Shard(1)}));
    const Tensor kernel = from_vector<float>({1, 2, 3, 4}, {1, 1, 4}).to(mesh.device());
    const ShardTensor y = conv(x, kernel, {.stride = {2}, .padding = {1}});
    EXPECT_EQ(y.shape(), {1, 3});
    EXPECT_EQ(values_in(y), {20, 40, 60});
    EXPECT_EQ(values_in(conv(astype(x, DType::kInt32), kernel.astype(DType::kInt32),
                             {.stride = {2}, .padding = {1}})),
              {20, 40, 60});
    const ShardTensor leaf = from_local(kernel.clone(), mesh, {Replicate()}).set_requires_grad();
    sum(conv(x, leaf, {.stride = {2}, .padding = {1}})).backward();
    EXPECT_EQ(values_in(leaf.grad()), {6, 9, 12, 15});
    const ShardTensor halves = conv(astype(x, DType::kBFloat16), kernel.astype(DType::kBFloat16));
    EXPECT(halves.dtype() == DType::kBFloat16 && values_in(halves) == Values{30, 40, 50, 60});
  });
}

TEST_CASE("a convolution moves only its halos, and keeps the cuts", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2}, on_backend());
    const ShardSpec spec(mesh, {2, 3, 20, 12}, {Shard(2), Shard(3)}, {{}, {}, {13, 7}, {4, 8}});
    const ShardTensor x = uniform(spec).set_requires_grad();
    const ShardTensor w = uniform(ShardSpec(mesh, {3, 3, 3, 3}, {Replicate(), Replicate()}));
    const Shape own = x.local().shape();
    const int64_t halo = 2 * 3 * (own[2] + own[3] + 1) * 8;
    ShardTensor y;
    EXPECT_EQ(received_in(world, [&] { y = conv(x, w, {.padding = {1}}); }), halo);
    EXPECT_EQ(y.spec(), spec);
    EXPECT_EQ(received_in(world, [&] { y.backward(y.detach()); }), halo);

    EXPECT_EQ(conv(x, w, {.padding = {{2, 0}, {0, 2}}}).spec(), spec);

    const no_communication guard;
    EXPECT_ERROR(conv(x, w), "conv", "no_communication", "halos");
    EXPECT_EQ(conv(x, slice(slice(w, 2, 0, 1), 3, 0, 1)).spec(), spec);
  });
}

TEST_CASE("a complex convolution has the gradients of its real form", "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    Tensors parts;
    for (const ShardSpec& spec :
         {ShardSpec(mesh, {1, 2, 7}, {Shard(2)}), ShardSpec(mesh, {2, 2, 3}, {Replicate()})})
      parts.insert(parts.end(),
                   {normal(spec).set_requires_grad(), normal(spec).set_requires_grad()});
    const auto gradients_of = [&](const ShardTensor& re, const ShardTensor& im) {
      sum(re * re + 3 * im).backward();
      Tensors flat;
      for (const ShardTensor& part : parts) {
        flat.push_back(flatten(part.grad()));
        part.clear_grad();
      }
      return concatenate(flat);
    };
    const auto part = [&](int x, int w) {
      return conv(parts[x], parts[w], {.padding = {1}, .edge = Constant(x + 1)});
    };
    const ShardTensor expected = gradients_of(part(0, 2) - part(1, 3), part(0, 3) + part(1, 2));
    const ShardTensor y = conv(complex(parts[0], parts[1]), complex(parts[2], parts[3]),
                               {.padding = {1}, .edge = Constant(std::complex(1.0, 2.0))});
    EXPECT(max(abs(gradients_of(real(y), imag(y)) - expected)).item<double>() < 1e-12);
  });
}

// This case is too large for the plain loops' gradients. Small whole numbers keep all sums exact.
TEST_CASE("a convolution of many tiles is the sum of shifted products", "[ranks][devices][large]") {
  if (fakes() != nullptr) return skip("the fakes' convolutions are slow");
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const auto drawn = [&](const Shape& shape, Placement placement) {
        return astype(randint(ShardSpec(mesh, shape, {placement}), -2, 3), dtype)
            .set_requires_grad();
      };
      const ShardTensor x = drawn({2, 17, 71, 401}, Shard(2));
      const ShardTensor w = drawn({18, 17, 3, 2}, Replicate());
      const ShardTensor y = conv(x, w, {.stride = {1, 2}, .padding = {1, 1}, .edge = Reflect()});
      const ShardTensor padded = pad(x, {0, 0, 1, 1}, Reflect());
      ShardTensor expected = zeros(y.spec(), dtype);
      for (int tap = 0; tap < 6; ++tap) {
        const ShardTensor cells =
            slice(slice(padded, 2, tap / 2, tap / 2 + 71), 3, tap % 2, tap % 2 + 402, 2);
        expected =
            expected + einsum("nchw,oc->nohw", {cells, select(select(w, 2, tap / 2), 2, tap % 2)});
      }
      EXPECT(all(y == expected).item<bool>());
      (y - expected).backward(drawn(y.shape(), Shard(2)));
      EXPECT(!any(x.grad() != 0).item<bool>() && !any(w.grad() != 0).item<bool>());
    }
  });
}

TEST_CASE("convolutions that make no sense fail on all ranks with the values", "[ranks]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor x = full(ShardSpec(mesh, {1, 6, 4}, {Shard(2)}), 1.0);
    const auto weight = [&](const Shape& shape) {
      return full(ShardSpec(mesh, shape, {Replicate()}), 1.0);
    };
    const ShardTensor w = weight({6, 6, 3});
    EXPECT_ERROR(conv(x, weight({2, 6, 7}), {.padding = {1}}), "conv:", "kernel of 7", "has 4",
                 "6 with its padding");
    EXPECT_ERROR(conv(x, w, {.dilation = {2}}), "spans 5");
    EXPECT_ERROR(conv(x, w, {.groups = 4}), "6 channels", "4 groups");
    EXPECT_ERROR(conv(x, weight({4, 2, 3}), {.groups = 3}), "4 output channels", "3 groups");
    EXPECT_ERROR(conv(x, w, {.groups = 2}), "has to be 3, not 6");
    EXPECT_ERROR(conv(x, w, {.groups = 0}), "0 groups");
    EXPECT_ERROR(conv(x, w, {.stride = {0}}), "stride [0]");
    EXPECT_ERROR(conv(x, w, {.stride = {1, 1}}), "stride [1, 1]");
    EXPECT_ERROR(conv(x, w, {.padding = {-1}}), "padding [-1]");
    EXPECT_ERROR(conv(x, w, {.edge = Keep()}), "Keep()");
    EXPECT_ERROR(conv(x, w, weight({5})), "bias", "[6]");
    EXPECT_ERROR(conv(x, weight({6, 6})), "3 to 5 dimensions");
    EXPECT_ERROR(conv_transpose(x, w, {.padding = {3}}), "conv_transpose:", "leaves 0 cells");
    EXPECT_ERROR(conv_transpose(x, w, {.stride = {2}, .output_padding = {2}}), "output padding 2");
    EXPECT_ERROR(conv_transpose(x, w, {.edge = Constant(1)}), "has to be 0");
    EXPECT_EQ(sum(conv(x, w)).item<double>(), 6 * 2 * 18);
  });
}

}  // namespace
}  // namespace shardtensor::test
