// Sums and intermediates of 16-bit floats run in at least float32, so a result is rounded once.

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/support/exact.h"

namespace shardtensor::test {
namespace {

// The tolerance is half an ulp, and a little for the rounding of float32 on the way.
constexpr double kRoundedOnce = 0.51;

// Adding 1 to this changes nothing in either dtype.
constexpr double kAbsorbing = 4096;

void on_halves(const std::function<void(const DeviceMesh&, DType)>& fn) {
  on_any_ranks([&](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : kHalfDTypes) {
      set_context(to_string(dtype));
      fn(mesh, dtype);
    }
  });
}

ShardTensor in_full(const DeviceMesh& mesh, const Values& values, const Shape& shape, DType dtype) {
  return sharded(values, ShardSpec(mesh, shape, {Replicate()}), dtype);
}

TEST_CASE("index_add of halves counts every row", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    for (const Placement placement : {Replicate(), Shard(0)}) {
      for (const double count : {2048, 4096}) {
        const ShardSpec rows(mesh, {static_cast<int64_t>(count)}, {Shard(0)});
        const ShardTensor x = zeros(ShardSpec(mesh, {2}, {placement}), dtype);
        const ShardTensor sums = index_add(x, 0, zeros(rows, DType::kInt64), full(rows, 1, dtype));
        EXPECT_EQ(sums.dtype(), dtype);
        EXPECT_EQ(values_in(sums), {count, 0});
      }
      const ShardTensor x = sharded({-kAbsorbing, 5}, ShardSpec(mesh, {2}, {placement}), dtype);
      index_add(x, 0, along(mesh, {0, 0}, DType::kInt64), along(mesh, {kAbsorbing, 1}, dtype), x);
      EXPECT_EQ(values_in(x), {1, 5});
    }
  });
}

TEST_CASE("the gradient of index_select of halves counts every use of a row", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    for (const Placement placement : {Replicate(), Shard(0)}) {
      for (const int64_t rows : {3, 200}) {
        const ShardTensor table =
            zeros(ShardSpec(mesh, {rows}, {placement}), dtype).set_requires_grad(true);
        index_select(table, 0, along(mesh, {2, 2, 0, 2, 2}, DType::kInt64))
            .backward(along(mesh, {kAbsorbing, 1, 7, 1, -kAbsorbing}, dtype));
        Values expected(rows);
        expected[0] = 7;
        expected[2] = 2;
        EXPECT_EQ(table.grad().dtype(), dtype);
        EXPECT_EQ(values_in(table.grad()), expected);
      }
    }
  });
}

TEST_CASE("linear of halves adds its bias before it rounds", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    for (const double large : {512.0, kAbsorbing}) {
      const ShardTensor y =
          linear(along(mesh, {large, 1}, dtype), in_full(mesh, {1, 1}, {1, 2}, dtype),
                 in_full(mesh, {-large}, {1}, dtype));
      EXPECT_EQ(y.dtype(), dtype);
      EXPECT_EQ(values_in(y), {1});
    }
  });
}

TEST_CASE("sums, convolutions and pools of halves lose no term", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    const ShardTensor x = along(mesh, {kAbsorbing, 1, 1, -kAbsorbing}, dtype);
    const ShardTensor ones = along(mesh, {1, 1, 1, 1}, dtype);
    const ShardTensor line = reshape(x, {1, 1, 4});
    EXPECT_EQ(values_in(sum(x)), {2});
    EXPECT_EQ(values_in(mean(x)), {0.5});
    EXPECT_EQ(values_in(cumsum(x, 0))[3], 2);
    EXPECT_EQ(values_in(dot(x, ones)), {2});
    EXPECT_EQ(values_in(matmul(x, ones)), {2});
    EXPECT_EQ(values_in(avg_pool(line, {4})), {0.5});
    EXPECT_EQ(values_in(conv(line, in_full(mesh, {1, 1}, {1, 1, 2}, dtype),
                             in_full(mesh, {-kAbsorbing}, {1}, dtype)))[0],
              1);
  });
}

TEST_CASE("a pending sum of halves is rounded once, wherever it goes", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    const int64_t ranks = mesh.size();
    const int rank = mesh.world().rank();
    const double term = (rank == 0 ? kAbsorbing : 0) + (rank == ranks - 1 ? -kAbsorbing : 0) +
                        (rank > 0 && rank < ranks - 1 ? 1 : 0);
    for (const int64_t length : {2, 12, 40001}) {
      const Tensor part = Tensor::empty({length}, dtype, mesh.device());
      part.fill(term);
      const ShardTensor x = from_local(part, mesh, {Partial()});
      const Values expected(length, std::max(static_cast<double>(ranks) - 2, 0.0));
      EXPECT_EQ(values_in(x), expected);
      EXPECT_EQ(values_in(x.redistribute({Shard(0)})), expected);
      const Tensor gathered = x.gather(0);
      if (rank == 0) EXPECT_EQ(gathered.astype(DType::kFloat64).to_vector<double>(), expected);

      const ShardTensor leaf =
          zeros(ShardSpec(mesh, {length}, {Replicate()}), dtype).set_requires_grad(true);
      leaf.backward(x);
      EXPECT_EQ(leaf.grad().dtype(), dtype);
      EXPECT_EQ(values_in(leaf.grad()), expected);
    }
  });
}

TEST_CASE("the gradient of a half is rounded once, over all its uses and broadcasts",
          "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    for (const bool is_leaf : {true, false}) {
      const ShardTensor leaf = along(mesh, {0, 0}, dtype).set_requires_grad(true);
      const ShardTensor x = is_leaf ? leaf : -leaf;
      sum(stack({x * kAbsorbing, x * 1, x * -kAbsorbing})).backward();
      EXPECT_EQ(leaf.grad().dtype(), dtype);
      EXPECT_EQ(values_in(leaf.grad()), Values(2, is_leaf ? 1 : -1));
    }
    // The products that the gradient sums are 90,000 and -89,400, which neither dtype holds.
    const ShardTensor factors = along(mesh, {300, -298}, dtype);
    const ShardTensor w = in_full(mesh, {0}, {1}, dtype).set_requires_grad(true);
    (w * factors).backward(along(mesh, {300, 300}, dtype));
    EXPECT_EQ(values_in(w.grad()), {600});
    w.clear_grad();
    dot(w, factors).backward(in_full(mesh, {300}, {}, dtype));
    EXPECT_EQ(values_in(w.grad()), {600});

    const ShardTensor divisor = along(mesh, {0x1p-10}, dtype).set_requires_grad(true);
    (1 / divisor).backward(along(mesh, {0x1p-12}, dtype));
    EXPECT_EQ(values_in(divisor.grad()), {-256});
  });
}

TEST_CASE("ghost cells and padding of halves return all their terms", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    // Twelve ghost cells before the first cell and after the last each return a 1.
    const ShardSpec spec(mesh, {3}, {Shard(0)});
    const double big = dtype == DType::kFloat16 ? 2048 : 256;
    const ShardTensor field =
        with_halo(zeros(spec, dtype), {.width = {12}, .boundary = {ReplicateEdge()}});
    const ShardTensor wide =
        with_halo(zeros(spec, DType::kFloat64), {.width = {12}, .boundary = {ReplicateEdge()}});
    for (const ShardTensor& each : {field, wide}) {
      each.local_with_halo().fill(1);
      each.local().fill(big);
    }
    accumulate_halo({field, wide});
    EXPECT(values_in(wide)[0] >= big + 12);
    EXPECT_EQ(values_in(field), rounded_to(dtype, values_in(wide)));

    // The one cell gets the gradients of all its images.
    for (const Edge& edge : {Periodic(), ReplicateEdge()}) {
      const ShardTensor x = along(mesh, {0}, dtype).set_requires_grad(true);
      pad(x, {{2, 2}}, edge).backward(along(mesh, {1, -kAbsorbing, 1, kAbsorbing, 1}, dtype));
      EXPECT_EQ(values_in(x.grad()), {3});
    }
  });
}

TEST_CASE("gradients of reductions of halves are rounded once", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    using Formula = std::function<double(size_t)>;
    const auto check = [&](const Values& operands, const Values& seed,
                           const std::function<ShardTensor(const ShardTensor&)>& fn,
                           const Formula& slope) {
      const ShardTensor x = along(mesh, operands, dtype).set_requires_grad(true);
      const ShardTensor y = fn(x);
      EXPECT_EQ(y.dtype(), dtype);
      y.backward(in_full(mesh, seed, y.shape(), dtype));
      Values expected;
      for (size_t i = 0; i < operands.size(); ++i) expected.push_back(slope(i));
      EXPECT_ULPS(x.grad(), expected, kRoundedOnce);
    };
    const Values x = {1.25, -7.5, 3.75, 0.5, -2};
    const Values g = {17, 16, 16.5, 15, 18};
    Values p;
    for (const double value : x) p.push_back(std::exp(value));
    const double total = std::reduce(p.begin(), p.end());
    for (double& value : p) value /= total;
    const double expectation = std::inner_product(p.begin(), p.end(), g.begin(), 0.0);
    const double length = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
    check(
        x, g, [](const ShardTensor& a) { return softmax(a, 0); },
        [&](size_t i) { return p[i] * (g[i] - expectation); });
    check(
        x, g, [](const ShardTensor& a) { return log_softmax(a, 0); },
        [&](size_t i) { return g[i] - p[i] * std::reduce(g.begin(), g.end()); });
    check(
        x, {3000}, [](const ShardTensor& a) { return logsumexp(a); },
        [&](size_t i) { return rounded_to(dtype, {3000})[0] * p[i]; });
    check(
        x, {7}, [](const ShardTensor& a) { return norm(a); },
        [&](size_t i) { return 7 * x[i] / length; });

    // The mean, 200 1/3, lies between two halves.
    const Values close = {200, 200, 201};
    check(
        close, {1}, [](const ShardTensor& a) { return var(a); },
        [&](size_t i) { return 2 * (close[i] - 601.0 / 3) / 3; });
    check(
        close, {1}, [](const ShardTensor& a) { return std(a); },
        [&](size_t i) { return (close[i] - 601.0 / 3) / std::sqrt(2.0); });
    const Values tiny = {0x1p-14, 0x1p-13};
    check(
        tiny, {1}, [](const ShardTensor& a) { return prod(a); },
        [&](size_t i) { return tiny[1 - i]; });
  });
}

TEST_CASE("losses of halves take their differences in float32", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    const ShardTensor far = along(mesh, {0x1p15, 0, 0, 0}, dtype);
    EXPECT_EQ(values_in(nn::mae_loss(far, -far)), {0x1p14});
    const ShardTensor loss = nn::mse_loss(along(mesh, {100}, dtype), 100.03125);
    EXPECT_EQ(loss.dtype(), dtype);
    EXPECT_EQ(values_in(loss), {0x1p-10});
  });
}

TEST_CASE("dropout and clipping do not round their factors to a half", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    Values values(100);
    std::iota(values.begin(), values.end(), 101);
    const ShardTensor dropped =
        dropout(along(mesh, values, dtype), 0.1, {.generator = Generator(2)});
    const Values got = values_in(dropped);
    for (size_t i = 0; i < values.size(); ++i) values[i] = got[i] == 0 ? 0 : values[i] / 0.9;
    EXPECT(std::ranges::count(got, 0) < 30);
    EXPECT_ULPS(dropped, values, kRoundedOnce);

    const ShardTensor w = along(mesh, {0, 0}, dtype).set_requires_grad(true);
    w.backward(along(mesh, {3 * 0x1p13, 4 * 0x1p13}, dtype));
    EXPECT_EQ(nn::clip_grad_norm({{"w", w}}, 1e-3), 5 * 0x1p13);
    EXPECT_ULPS(w.grad(), {0.6e-3, 0.8e-3}, kRoundedOnce);
  });
}

// Returns small integers, whose sums of products are exact in float32.
Values small_integers(int64_t count, int64_t seed) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = static_cast<double>(((i + seed) * 2654435761 >> 13) % 15 - 7);
  return values;
}

TEST_CASE("a function of many halves gives what float32 does for each", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    std::vector<uint16_t> bits(1 << 16);
    std::iota(bits.begin(), bits.end(), uint16_t{0});
    using Unary = std::function<ShardTensor(const ShardTensor&)>;
    for (const DType dtype : kHalfDTypes) {
      const Tensor every = Tensor::empty({std::ssize(bits)}, dtype);
      std::memcpy(every.raw_data(), bits.data(), 2 * bits.size());
      const ShardTensor x = from_local(every.to(mesh.device()), mesh, {Replicate()});
      for (const Unary& fn : std::vector<Unary>{[](const ShardTensor& y) { return exp(y); },
                                                [](const ShardTensor& y) { return gelu(y); },
                                                [](const ShardTensor& y) { return softplus(y); }}) {
        EXPECT(allclose(fn(x), astype(fn(astype(x, DType::kFloat32)), dtype),
                        {.rtol = 0, .atol = 0, .equal_nan = true}));
      }
    }
  });
}

TEST_CASE("products of halves are exact sums rounded once, for every kernel", "[ranks][devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    // The sizes are the batch, m, k and n. They cross the edges of groups, work items and panels.
    const std::vector<std::array<int64_t, 4>> sizes = {
        {1, 1, 37, 1043}, {2, 3, 5, 6},      {3, 21, 48, 2},  {1, 1, 1, 1},
        {2, 17, 19, 131}, {1, 18, 1030, 17}, {1, 1025, 1, 17}};
    for (const auto& [batch, m, k, n] : sizes) {
      const Values a = small_integers(batch * m * k, 1);
      const Values b = small_integers(batch * k * n, 2);
      Values exact(batch * m * n);
      for (int64_t at = 0; at < std::ssize(exact); ++at) {
        for (int64_t term = 0; term < k; ++term)
          exact[at] += a[at / n * k + term] * b[(at / n / m * k + term) * n + at % n];
      }
      for (int form = 0; form < 8; ++form) {
        const DType dtype = kHalfDTypes[form / 4];
        set_context(to_string(Shape{batch, m, k, n, form}));
        const auto laid = [&](const Values& values, const Shape& shape, bool is_by_columns) {
          const ShardTensor x = in_full(mesh, values, shape, dtype);
          return is_by_columns ? transpose(clone(transpose(x, 1, 2)), 1, 2) : x;
        };
        const ShardTensor product =
            matmul(laid(a, {batch, m, k}, form % 2 == 1), laid(b, {batch, k, n}, form % 4 > 1));
        EXPECT_EQ(product.dtype(), dtype);
        EXPECT_EQ(values_in(product), rounded_to(dtype, exact));
      }
    }
  });
}

TEST_CASE("linear of halves and its gradients are rounded once on any layout", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    for (const Placement of_x : {Replicate(), Shard(0), Shard(2)}) {
      for (const Placement of_weight : {Replicate(), Shard(0), Shard(1)}) {
        const auto results = [&](DType as) {
          const auto leaf = [&](const Shape& shape, Placement placement) {
            Values values = small_integers(shape.numel(), shape.numel());
            for (double& value : values) value *= 5;
            return sharded(values, ShardSpec(mesh, shape, {placement}), as).set_requires_grad();
          };
          const ShardTensor x = leaf({2, 9, 20}, of_x);
          const ShardTensor weight = leaf({19, 20}, of_weight);
          const ShardTensor bias = leaf({19}, Replicate());
          const ShardTensor y = linear(x, weight, bias);
          y.backward(leaf(y.shape(), Shard(1)).detach());
          return std::array{y, x.grad(), weight.grad(), bias.grad()};
        };
        const std::array exact = results(DType::kFloat64);
        const std::array got = results(dtype);
        for (size_t which = 0; which < got.size(); ++which) {
          EXPECT_EQ(got[which].dtype(), dtype);
          EXPECT_EQ(values_in(got[which]), rounded_to(dtype, values_in(exact[which])));
        }
      }
    }
  });
}

TEST_CASE("dense arithmetic on halves rounds each result once", "[ranks][devices]") {
  on_halves([](const DeviceMesh& mesh, DType dtype) {
    constexpr int64_t kRow = 531;
    Values a(3 * kRow);
    for (size_t i = 0; i < a.size(); ++i) a[i] = 9 * std::sin(static_cast<double>(i));
    a[40] = NAN;
    a[700] = HUGE_VAL;
    a = rounded_to(dtype, a);
    const Values row(a.end() - kRow, a.end());
    const ShardTensor x = sharded(a, ShardSpec(mesh, {3, kRow}, {Shard(0)}), dtype);
    const ShardTensor y = in_full(mesh, row, {kRow}, dtype);
    const auto check = [&](const ShardTensor& got,
                           const std::function<double(double, double)>& fn) {
      Values expected(a.size());
      for (size_t i = 0; i < a.size(); ++i) expected[i] = fn(a[i], row[i % kRow]);
      EXPECT_SAME(values_in(got), rounded_to(dtype, expected));
    };
    check(x + y, std::plus());
    check(y - x, [](double p, double q) { return q - p; });
    check(x * y, std::multiplies());
    check(x * 3, [](double p, double) { return p * 3; });
    check(clip(x, -2, y), [](double p, double q) { return std::min(std::max(p, -2.0), q); });
    x += x;
    check(x, [](double p, double) { return p + p; });
  });
}

TEST_CASE("norms and softmax of long rows match float64, with their gradients",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    using Function = std::function<ShardTensor(const ShardTensor&, const ShardTensor&)>;
    const std::vector<Function> functions = {
        [](const ShardTensor& x, const ShardTensor& w) { return layer_norm(x, w.shape(), {w, w}); },
        [](const ShardTensor& x, const ShardTensor& w) { return layer_norm(x, w.shape()); },
        [](const ShardTensor& x, const ShardTensor&) { return instance_norm(x); },
        [](const ShardTensor& x, const ShardTensor&) { return softmax(x, -1); },
        [](const ShardTensor& x, const ShardTensor&) { return log_softmax(x, {1, 2}); }};
    for (const int64_t rows : {1, 2, 131}) {
      for (size_t index = 0; index < functions.size(); ++index) {
        const auto results = [&](DType dtype) {
          const auto made = [&](const Shape& shape, int64_t seed, double offset) {
            const ShardSpec spec(mesh, shape, {Shard(0)});
            return sharded(small_integers(shape.numel(), seed), spec, dtype) / 2 + offset;
          };
          const ShardTensor x = made({rows, 2, 19}, 1, 100).set_requires_grad();
          const ShardTensor w = made({2, 19}, 2, 0).set_requires_grad();
          const ShardTensor y = functions[index](x, w);
          y.backward(made(y.shape(), 3, 0));
          std::vector<ShardTensor> all = {y, functions[index](x.detach(), w.detach()), x.grad()};
          if (index == 0) all.push_back(w.grad());
          return all;
        };
        const std::vector<ShardTensor> exact = results(DType::kFloat64);
        for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
          set_context(to_string(dtype) + to_string(Shape{rows, index}));
          const std::vector<ShardTensor> got = results(dtype);
          for (size_t which = 0; which < got.size(); ++which) {
            EXPECT_EQ(got[which].dtype(), dtype);
            // Sums of float32 terms may cancel, which leaves an absolute error.
            const auto is_near = [&](double a, double b) {
              return std::abs(a - b) <= kRoundedOnce * ulp_at(b, dtype) + 2e-5;
            };
            record_pairs(values_in(got[which]), values_in(exact[which]), is_near, __FILE__,
                         __LINE__);
          }
        }
      }
    }
    // The rows have a masked entry, an infinity, a NaN, and nothing but masked entries.
    Values special(4 * 16, 0);
    special[3] = -HUGE_VAL;
    special[17] = HUGE_VAL;
    special[47] = NAN;
    std::fill(special.begin() + 48, special.end(), -HUGE_VAL);
    const auto softmax_as = [&](DType dtype) {
      return values_in(softmax(in_full(mesh, special, {4, 16}, dtype), 1));
    };
    EXPECT_SAME(softmax_as(DType::kBFloat16),
                rounded_to(DType::kBFloat16, softmax_as(DType::kFloat64)));
  });
}

TEST_CASE("tensors convert between halves and float32 as single elements do") {
  const auto check = [](auto half, DType dtype) {
    using Half = decltype(half);
    std::vector<Half> halves(1 << 16);
    for (size_t bits = 0; bits < halves.size(); ++bits)
      halves[bits].bits = static_cast<uint16_t>(bits);
    // A row that has a NaN is converted without vector instructions, so the rows are short.
    const auto in_rows = [](const auto& values, DType to) {
      const Tensor from = from_vector(values, {values.size()});
      Tensor converted = Tensor::empty(from.shape(), to);
      for (int64_t first = 0; first < from.numel(); first += 64)
        converted.slice(0, first, first + 64)
            .copy_from(from.slice(0, first, first + 64).astype(to));
      return converted;
    };
    const Tensor widened = in_rows(halves, DType::kFloat32);
    const auto bits_of = [](float value) { return std::bit_cast<uint32_t>(value); };
    EXPECT(std::ranges::equal(widened.to_vector<float>(), halves, {}, bits_of, bits_of));
    EXPECT_SAME(
        from_vector(halves, {halves.size()}).astype(DType::kFloat64).template to_vector<double>(),
        Values(halves.begin(), halves.end()));

    // The inputs are each half, and the floats at and beside the tie with the next.
    std::vector<float> floats = {1e30F, -1e-30F, 1e-45F, 3.4e38F};
    for (const float value : halves) {
      const auto tie =
          static_cast<float>(value + (std::isfinite(value) ? ulp_at(value, dtype) / 2 : 0));
      for (const float each :
           {value, tie, -tie, std::nextafter(tie, HUGE_VALF), std::nextafter(tie, -HUGE_VALF)})
        floats.push_back(each);
    }
    for (const Tensor& narrowed :
         {in_rows(floats, dtype), from_vector(floats, {floats.size()}).astype(dtype)}) {
      EXPECT(std::ranges::equal(narrowed.to_vector<Half>(), floats, {}, &Half::bits,
                                [](float value) { return Half(value).bits; }));
    }
  };
  check(Float16(), DType::kFloat16);
  check(BFloat16(), DType::kBFloat16);
}

}  // namespace
}  // namespace shardtensor::test
