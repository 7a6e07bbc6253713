// These tests cover what the table of operators does not: known mistakes, aliasing, traffic and
// errors.

#include <malloc.h>

#include <algorithm>
#include <cmath>

#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

namespace st = shardtensor;

ShardTensor count_up(const DeviceMesh& mesh, const Shape& shape, std::vector<Placement> placements,
                     const Cuts& cuts = {}) {
  return st::arange(ShardSpec(mesh, shape, std::move(placements), cuts),
                    {.dtype = DType::kFloat32});
}

TEST_CASE("operators give global results on unequal cuts, terms and overlapping views",
          "[ranks][devices]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const auto cut = [&](const Values& values, int64_t first) {
      return sharded(values, ShardSpec(mesh, {values.size()}, {Shard(0)},
                                       {{first, std::ssize(values) - first}}));
    };
    EXPECT_EQ(values_in(cut({1, 2, 3}, 2) + cut({10, 20, 30}, 1)), {11, 22, 33});

    const ShardTensor columns = count_up(mesh, {2, 4}, {Shard(-1)});
    ShardTensor totals;
    EXPECT_EQ(received_in(world, [&] { totals = sum(columns.redistribute({Shard(1)}), -1); }), 0);
    EXPECT_EQ(values_in(totals), {6, 22});

    const ShardTensor rows = sharded({1, 2, 9, 3, 4, 8, 8, 0}, columns.spec());
    EXPECT_EQ(values_in(max(rows, 1)), {9, 8});
    EXPECT_EQ(values_in(argmax(rows, 1)), {2, 1});

    const Tensor term = from_vector({world.rank() == 0 ? 0.75F : 0.5F}, {1}).to(mesh.device());
    EXPECT_EQ(values_in(astype(from_local(term, mesh, {Partial()}), DType::kInt64)), {1});

    const ShardTensor reshaped = reshape(count_up(mesh, {3, 4}, {Shard(1)}), {2, 6});
    EXPECT_EQ(values_in(reshaped), {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});

    const ShardTensor x = along(mesh, {1, 2, 3, 4, 5, 6});
    slice(x, 0, 1, kEnd) += slice(x, 0, 0, -1);
    EXPECT_EQ(values_in(x), {1, 3, 5, 7, 9, 11});

    EXPECT_EQ(values_in(pad(cut({1, 2, 3, 4, 5}, 3), {{2, 0}}, ReplicateEdge())),
              {1, 1, 1, 2, 3, 4, 5});
    for (const int k : {2, 3, -1})
      EXPECT_EQ((sum(along(mesh, {0, 1, 2, 3})) * k).item<int>(), 6 * k);
  });
}

TEST_CASE("a permuted mesh keeps its order, and an addend joins a sum once", "[ranks][devices]") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh = DeviceMesh::from_ranks(world, {4}, {2, 0, 3, 1}, on_backend());
    const ShardTensor doubled = scatter_tensor(arange({4}), 0, mesh, {Shard(0)}) +
                                count_up(mesh, {4}, {Replicate()}).redistribute({Shard(0)});
    EXPECT_EQ(values_in(doubled), {0, 2, 4, 6});
    EXPECT_EQ(doubled.spec().box(2).offset[0], 0);
    EXPECT_EQ((sum(count_up(mesh, {8}, {Shard(0)})) + 5).item<int>(), 33);

    const ShardTensor terms =
        from_local(from_vector({int64_t{world.rank()}}, {1}).to(mesh.device()), mesh, {Partial()});
    const ShardTensor total = terms + full(ShardSpec(mesh, {1}, {Replicate()}), int64_t{16777217});
    EXPECT(total.dtype() == DType::kInt64 && total.item<int64_t>() == 16777223);
  });
}

// If these compiled, they would do something other than they seem to.
static_assert(!std::is_assignable_v<ShardTensor, ShardTensor> &&
              !std::is_convertible_v<double, Dims>);

TEST_CASE("a term of 0 in a pending sum does not meet an infinity", "[ranks][devices]") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, on_backend());
    const ShardTensor terms = full(ShardSpec(mesh, {2, 8}, {Partial()}), 2.0);
    const ShardTensor infinities = full(ShardSpec(mesh, {8}, {Replicate()}), INFINITY);
    EXPECT(all(matmul(terms, infinities) == INFINITY).item<bool>() &&
           all(terms * infinities == INFINITY).item<bool>());
  });
}

TEST_CASE("fresh scalars leave memory and the plan cache flat") {
  const DeviceMesh alone(World::alone(), {1});
  const ShardTensor x = count_up(alone, {200}, {Shard(0)});
  const ShardSpec scalar(alone, {}, {Replicate()});
  const MemoryStats before = memory_stats();
  const auto heap_before = static_cast<int64_t>(mallinfo2().uordblks);
  const int64_t plans = plan_cache_stats().entries;
  for (int k = 0; k < 100000; ++k) {
    if ((x * full(scalar, static_cast<float>(k))).local().data<float>()[3] !=
        static_cast<float>(3 * k))
      FAIL(k);
  }
  CHECK(memory_stats().bytes_in_use == before.bytes_in_use);
  CHECK(memory_stats().system_allocations <= before.system_allocations + 1);
  CHECK(static_cast<int64_t>(mallinfo2().uordblks) - heap_before < 100000);
  CHECK(plan_cache_stats().entries == plans);
}

TEST_CASE("which operators alias does not depend on the layout", "[ranks][devices]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    using Unary = ShardTensor (*)(const ShardTensor&);
    for (const Placement placement : {Shard(0), Shard(1), Replicate(), Partial()}) {
      const auto total_after_writing_to = [&](Unary derive) {
        const ShardTensor x = count_up(mesh, {5, 3}, {placement});
        assign(derive(x), 0);
        return sum(x).item<int>();
      };
      set_context(to_string(placement));
      EXPECT_EQ(total_after_writing_to([](auto& x) { return x.detach(); }), 0);
      EXPECT_EQ(total_after_writing_to(
                    [](auto& x) { return unsqueeze(permute(transpose(x), {1, 0}), 0); }),
                0);
      EXPECT_EQ(total_after_writing_to([](auto& x) { return slice(x, 0, 1, 5, 2); }),
                105 - 12 - 30);
      EXPECT_EQ(total_after_writing_to(
                    [](auto& x) { return squeeze(slice(slice(x, 0, 4, 5), 1, 2, 3)); }),
                105 - 14);
      for (const Unary copy : std::initializer_list<Unary>{
               [](auto& x) { return astype(x, x.dtype()); }, [](auto& x) { return roll(x, 0); },
               [](auto& x) { return pow(x, 1); },
               [](auto& x) { return sum(x, std::vector<int>()); }}) {
        EXPECT_EQ(total_after_writing_to(copy), 105);
      }
      // These cannot be written to while their source is in use, so the source is written to.
      for (const Unary copy : std::initializer_list<Unary>{
               [](auto& x) { return reshape(x, x.shape()); }, [](auto& x) { return flatten(x); },
               [](auto& x) { return select(x, 0, 1); }, [](auto& x) { return split(x, 1)[0]; },
               [](auto& x) { return real(x); }, [](auto& x) { return broadcast_to(x, x.shape()); },
               [](auto& x) { return diagonal(x); }, [](auto& x) { return einsum("ij", {x}); }}) {
        const ShardTensor source = count_up(mesh, {5, 3}, {placement});
        const ShardTensor copied = copy(source);
        EXPECT_ERROR(assign(copied, 0), "copy");
        const int before = sum(copied).item<int>();
        assign(source, 0);
        EXPECT(before > 0 && sum(copied).item<int>() == before);
      }
      // A view follows later writes to its base, too.
      const ShardTensor x = count_up(mesh, {5, 3}, {placement});
      const ShardTensor row = squeeze(slice(x, 0, 3, 4));
      x *= 2;
      EXPECT_EQ(values_in(row), {18, 20, 22});
    }
  });
}

TEST_CASE("operators along a sharded dimension gather nothing, and stay sharded",
          "[ranks][devices]") {
  on_ranks({2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    constexpr int64_t kRow = 32 * sizeof(float);
    const int64_t peers = world.size() - 1;
    const ShardTensor x = count_up(mesh, {256, 32}, {Shard(0)});
    const int64_t share = x.local().numel();
    const auto check = [&](const char* name, int64_t most_bytes,
                           const std::function<ShardTensor()>& fn) {
      set_context(name);
      ShardTensor result;
      const int64_t received = received_in(world, [&] { result = fn(); });
      EXPECT_EQ(std::max(received, most_bytes), most_bytes);
      EXPECT(result.local().numel() <= share + 4 * 32);
    };
    check("slice", 0, [&] { return slice(x, 0, 3, 200, 2); });
    check("roll", 2 * kRow, [&] { return roll(x, 2, 0); });
    check("roll all", sizeof(float), [&] { return roll(x, 1); });
    check("pad", 0, [&] { return pad(x, {2, 0}, Reflect()); });
    check("pad round", 2 * kRow, [&] { return pad(x, {2, 0}, Periodic()); });
    check("mean", 16 * peers, [&] { return mean(x); });
    check("mean of rows", 0, [&] { return mean(x, 0); });
    check("var", 32 * peers, [&] { return var(x); });
    check("var of rows", 4 * kRow * peers, [&] { return var(x, 0); });
    check("argmax", 32 * peers, [&] { return argmax(x); });
    check("softmax", 4 * kRow * peers, [&] { return softmax(x, 0); });
    check("cumsum", 2 * kRow * peers, [&] { return cumsum(x, 0); });
    check("reshape", 0, [&] { return reshape(x, {64, 4, 32}); });
    check("reshape to few rows", 8 * share,
          [&] { return reshape(count_up(mesh, {8, 1024}, {Shard(1)}), {2, 4096}); });
    const ShardTensor table = count_up(mesh, {256, 32}, {Replicate()});
    const ShardTensor few = astype(count_up(mesh, {4}, {Shard(0)}), DType::kInt8);
    EXPECT(received_in(world, [&] {
             index_add(table, 0, few, count_up(mesh, {4, 32}, {Shard(0)}));
           }) < 4 * kRow);
    check("flip", 4 * share, [&] { return flip(x, 0); });
    check("select", kRow, [&] { return select(x, 0, 7); });
    check("diagonal", 0, [&] { return diagonal(x); });
    check("masked_select", 0, [&] { return masked_select(x, x % 3 == 0); });
    const Tensor index =
        from_vector<int64_t>({255, 255, 255, 255, 0, 0, 0, 0}, {8}).to(mesh.device());
    check("index_select", kRow, [&] { return index_select(x, 0, index); });
    check("matmul", 0, [&] { return matmul(x, count_up(mesh, {32, 32}, {Replicate()})); });
    check("fftn", 8 * share, [&] { return fftn(x); });
    EXPECT_EQ(ifftn(fftn(x)).spec(), x.spec());
    for (const int64_t n : {1024, 1021}) {
      check("fft of one line", 20 * 8 * 2048 / world.size(),
            [&] { return fft(count_up(mesh, {n}, {Shard(0)})); });
      EXPECT(fft(count_up(mesh, {n}, {Shard(0)})).local().numel() <= 1024 / world.size());
    }
  });
}

TEST_CASE("no_communication names the operator and the layouts", "[ranks][devices]") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor rows = count_up(mesh, {6, 6}, {Shard(0)});
    const ShardTensor columns = count_up(mesh, {6, 6}, {Shard(1)});
    const ShardTensor whole = count_up(mesh, {6, 6}, {Replicate()});
    const no_communication guard;
    const auto refused = [&] {
      EXPECT_ERROR(rows + columns, "add", "no_communication", "[Shard(0)]", "[Shard(1)]");
      EXPECT_ERROR(var(rows, 0), "var", "no_communication", "[Shard(0)]");
      EXPECT_ERROR(sum(rows), "sum", "no_communication");
      EXPECT_ERROR(roll(rows, 1, 0), "roll", "no_communication");
      EXPECT_ERROR(flatten(columns), "flatten", "no_communication");
      EXPECT_ERROR(fftn(rows), "fftn", "no_communication");
      EXPECT_ERROR(index_select(rows, 0, astype(select(whole, 0, 0), DType::kInt8)), "index_select",
                   "no_communication");
      EXPECT_ERROR(matmul(columns, rows) * 2, "multiply", "Partial");
      EXPECT_ERROR(map<float>(rows, columns, [](float value) { return value; }), "map");
    };
    EXPECT_EQ(received_in(world, refused), 0);
    const ShardTensor allowed = fft(softmax(matmul(rows * whole, whole), 1)) + roll(rows, 1, 1) +
                                columns.redistribute({Shard(0)});
    EXPECT_EQ(allowed.placements(), {Shard(0)});
  });
}

TEST_CASE("errors name the operator and both operands, and leave the mesh usable",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const DeviceMesh other(world, {-1, 1}, on_backend());
    const ShardTensor a = count_up(mesh, {4, 3}, {Shard(0)});
    const ShardTensor b = count_up(mesh, {5}, {Replicate()});
    const ShardTensor integers = astype(b, DType::kUInt8);
    EXPECT_ERROR(a + b, "add", "broadcast", "[4, 3]", "[5]");
    EXPECT_ERROR(matmul(a, b), "matmul", "[4, 3]", "[5]");
    EXPECT_ERROR(a * count_up(other, {3}, {Shard(0), Replicate()}), "multiply", "different meshes",
                 to_string(mesh), to_string(other));
    EXPECT_ERROR(b & integers, "bitwise_and", "float32", "uint8");
    EXPECT_ERROR(integers += b, "add", "float32", "uint8");
    EXPECT_ERROR(integers + 300, "add", "uint8", "300");
    EXPECT_ERROR(pow(integers, -1), "pow", "-1");
    EXPECT_ERROR(a + ShardTensor(), "add", "undefined");
    EXPECT_ERROR(add(1, 2), "add", "no ShardTensor");
    EXPECT_ERROR(assign(b, a), "assign", "[4, 3]", "[5]");
    EXPECT_ERROR(concatenate({a, b}), "concatenate", "[4, 3]", "[5]");
    EXPECT_ERROR(concatenate(std::vector<ShardTensor>()), "concatenate");
    EXPECT_ERROR(sum(a, {0, -2}), "sum", "twice");
    EXPECT_ERROR(var(a, 2), "var", "out of range");
    EXPECT_ERROR(reshape(a, {5, -1}), "reshape", "12 elements");
    EXPECT_ERROR(slice(a, 0, 3, 0, -1), "slice", "flip");
    EXPECT_ERROR(squeeze(a, 0), "squeeze", "not 1");
    EXPECT_ERROR(split(a, 3), "split", "equal sections");
    EXPECT_ERROR(einsum("ij,j->k", {a, select(a, 0, 0)}), "einsum", "ij,j->k");
    EXPECT_ERROR(rfft(fft(a)), "rfft", "real");
    EXPECT_ERROR(fft(a, {.n = 0}), "fft", "length");
    EXPECT_ERROR(uniform(a.spec(), {.dtype = DType::kInt8}), "uniform", "int8");
    EXPECT_ERROR(randint(a.spec(), 0, 300, {.dtype = DType::kInt8}), "randint", "299");
    // One rank alone holds what is wrong with these.
    EXPECT_ERROR(index_select(a, 0, along(mesh, {0, 1, 4}, DType::kInt32)), "index_select",
                 "index 4", "extent 4");
    const ShardTensor matrices = sharded({1, 2, 0}, ShardSpec(mesh, {3, 1, 1}, {Shard(0)}));
    EXPECT_ERROR(cholesky(matrices), "cholesky", "not positive definite");
    EXPECT_ERROR(solve(matrices, matrices), "solve", "singular");
    EXPECT_EQ(sum(a).item<int>(), 66);
  });
}

TEST_CASE("cholesky refuses a matrix with NaN", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardSpec spec(mesh, {2, 2}, {Replicate()});
    EXPECT_ERROR(cholesky(sharded({NAN, 0, 0, 1}, spec)), "not positive definite");
    EXPECT_ERROR(cholesky(sharded({4, NAN, NAN, 1}, spec)), "not positive definite");
  });
}

TEST_CASE("a plain Tensor is replicated, and bfloat16 is a half", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {1, 2, 3, 256}, DType::kBFloat16);
    const Tensor plain = from_vector<int8_t>({1, 1, -1, 1}, {4}).to(mesh.device());
    EXPECT((plain + x).dtype() == DType::kBFloat16 && !(plain + x).requires_grad());
    EXPECT_EQ(values_in(plain + x), {2, 3, 2, 256});
    EXPECT_EQ(values_in(concatenate({plain, x})), {1, 1, -1, 1, 1, 2, 3, 256});
    EXPECT_EQ(matmul(plain, x).item<int>(), 256);
    EXPECT_EQ((x * astype(x, DType::kFloat16)).dtype(), DType::kFloat32);
    if (!mesh.device().is_cpu()) EXPECT_ERROR(x + plain.to(Device::cpu()), "add", "cpu", "cuda");
  });
}

TEST_CASE("reproducible sums have the same bits on every layout", "[ranks][devices]") {
  const Shape shape = {23, 9};
  Random draws(7);
  Values values(shape.numel());
  for (double& value : values) {
    const int exponent = draws.between(-30, 30);
    value = std::ldexp(draws.between(-1000000, 1000000) / 3.0, exponent);
  }
  const auto results_under = [&](const ShardSpec& spec) {
    const ShardTensor x = sharded(values, spec, DType::kFloat64);
    const SumOptions options = {.reproducible = true};
    return values_in(
        concatenate({flatten(sum(x, {}, options)), mean(x, 0, options), dot(x, x * 0.3, 1, options),
                     sum(astype(x, DType::kFloat32), 0, options)}));
  };
  const Values alone =
      results_under(ShardSpec(DeviceMesh(World::alone(), {1}), shape, {Replicate()}));
  // The sum has 113 bits, which a long double has on Arm but not on x86-64.
#ifdef __x86_64__
  __float128 exact = 0;
#else
  long double exact = 0;
#endif
  for (const double value : values) exact += value;
  CHECK(alone[0] == static_cast<double>(exact));
  on_ranks({1, 2, 3, 6}, [&](World& world) {
    Random random(8);
    Arrangement side = {world.size() == 6 ? Shape{2, 3} : Shape{world.size()}, {}, {}, {}, {}};
    const DeviceMesh mesh(world, side.grid, on_backend());
    for (int trial = 0; trial < 4; ++trial) {
      side.place_at_random(random, shape, /*allows_partial=*/false);
      EXPECT(results_under(side.spec(mesh)) == alone);
    }
    if (world.size() == 6) return;
    const auto total = [&](const Values& terms) {
      return sum(along(mesh, terms, DType::kFloat64), {}, {.reproducible = true}).item<double>();
    };
    EXPECT_EQ(total({1e16, 1, -1e16}), 1);
    EXPECT_EQ(total({1e308, 1e308, -1e308, 5e-324}), 1e308);
    EXPECT_EQ(total({5e-324, 5e-324}), 1e-323);
    EXPECT_EQ(total({1, -INFINITY, 2}), -INFINITY);
    EXPECT(std::isnan(total({INFINITY, 1, -INFINITY})) && std::isnan(total({1, NAN})) &&
           total({}) == 0);
  });
}

TEST_CASE("random values do not depend on the layout", "[ranks][devices]") {
  const auto draws_under = [](const ShardSpec& spec) {
    manual_seed(spec.mesh().world(), 11);
    const ShardTensor first = uniform(spec);
    return values_in(stack({first, uniform(spec, {.dtype = DType::kFloat32}),
                            randint(spec, -5, 1000000), dropout(first, 0.25)}));
  };
  const Values alone =
      draws_under(ShardSpec(DeviceMesh(World::alone(), {1}), {4, 4}, {Replicate()}));
  Values uniforms(alone.begin(), alone.begin() + 48);
  std::ranges::sort(uniforms);
  CHECK(std::ranges::adjacent_find(uniforms) == uniforms.end());
  on_ranks({1, 2, 4}, [&](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto normals_under = [&](Placement placement) {
      return values_in(normal(ShardSpec(mesh, {4, 4}, {placement}), {.generator = Generator(3)}));
    };
    for (const Placement placement : {Shard(0), Shard(1), Partial()}) {
      EXPECT(draws_under(ShardSpec(mesh, {4, 4}, {placement})) == alone);
      EXPECT(normals_under(placement) == normals_under(Replicate()));
    }
  });
}

TEST_CASE("random values are Philox's, and have their distributions", "[ranks][devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    const ShardSpec spec(mesh, {100000}, {Shard(0)});
    // This is Random123's published answer of philox4x32-10 for a counter and a key of zeros.
    EXPECT_EQ(select(uniform(spec, {.generator = Generator(0)}), 0, 0).item<double>(),
              std::ldexp(0xe169c58d6627e8d5 >> 11, -53));
    const auto is_near = [](const ShardTensor& got, double expected, double margin) {
      return std::abs(got.item<double>() - expected) < margin;
    };
    manual_seed(world, 5);
    const ShardTensor flat = uniform(spec, {.low = -1, .high = 3});
    EXPECT(is_near(mean(flat), 1, 0.02) && is_near(var(flat), 16.0 / 12, 0.02));
    EXPECT(max(uniform(spec, {.dtype = DType::kBFloat16})).item<double>() < 1);
    const ShardTensor bell = normal(spec, {.mean = 2, .stddev = 3});
    EXPECT(is_near(mean(bell), 2, 0.04) && is_near(st::std(bell), 3, 0.03) &&
           is_near(mean(bell < 5), 0.8413, 0.005));
    const ShardTensor noise = normal(spec, {.dtype = DType::kComplex64});
    EXPECT(is_near(var(real(noise)), 0.5, 0.01) && is_near(var(imag(noise)), 0.5, 0.01));
    const ShardTensor dice = randint(spec, -2, 4, {.dtype = DType::kInt8});
    EXPECT(min(dice).item<int>() == -2 && max(dice).item<int>() == 3 &&
           is_near(mean(dice == 0), 1.0 / 6, 0.005));
    const ShardTensor ones = full(spec, 1.0).set_requires_grad(true);
    const ShardTensor kept = dropout(ones, 0.2);
    sum(kept).backward();
    EXPECT(is_near(mean(kept == 0), 0.2, 0.005) && max(kept).item<double>() == 1.25 &&
           all(ones.grad() == kept).item<bool>());
  });
}

TEST_CASE("ranks whose generators differ are told so", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2}, on_backend());
    const ShardTensor x =
        uniform(ShardSpec(mesh, {4}, {Shard(0)}), {.generator = Generator(world.rank())});
    EXPECT_ERROR(sum(x), "disagree", "generator", "uniform");
  });
}

}  // namespace
}  // namespace shardtensor::test
