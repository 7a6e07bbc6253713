// These tests compare with plain loops at sizes where kernels use tiles, slabs, blocks, several
// passes and threads.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

Values whole_numbers(int64_t count, uint64_t seed) {
  Random random(seed);
  Values values(count);
  for (double& value : values) value = random.between(-1000, 1000);
  return values;
}

TEST_CASE("large elementwise operators, reductions and scans match plain loops",
          "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const auto& [rows, columns] :
         {std::pair<int64_t, int64_t>(601, 503), {100003, 3}, {2, 140001}}) {
      if (fakes() != nullptr && rows != 601 && world.size() > 1) continue;
      const Values values = whole_numbers(rows * columns, 1);
      Values mixed(values.size());
      Values running(values.size());
      Values by_row(rows);
      Values by_column(columns);
      Values best(rows);
      for (int64_t i = 0; i < rows; ++i) {
        const double* row = &values[i * columns];
        best[i] = static_cast<double>(std::max_element(row, row + columns) - row);
        for (int64_t j = 0; j < columns; ++j) {
          mixed[i * columns + j] = row[j] * values[j * rows + i] - values[j];
          by_row[i] += row[j];
          running[i * columns + j] = by_column[j] += row[j];
        }
      }
      const ShardTensor x = sharded(values, ShardSpec(mesh, {rows, columns}, {Shard(0)}));
      const ShardTensor turned =
          transpose(sharded(values, ShardSpec(mesh, {columns, rows}, {Shard(1)}), DType::kInt16));
      set_context(to_string(x));
      EXPECT(values_in(x * turned - select(x, 0, 0)) == mixed);
      EXPECT(values_in(sum(x, 1)) == by_row && values_in(sum(transpose(x), 1)) == by_column);
      EXPECT(values_in(cumsum(x, 0)) == running);
      EXPECT(values_in(argmax(x, 1)) == best);
      EXPECT_EQ(max(turned).item<double>(), std::ranges::max(values));
    }
  });
}

TEST_CASE("large float32 products of views equal those of integers") {
  const DeviceMesh mesh(World::alone(), {1});
  const auto drawn = [&](int64_t rows, int64_t columns, bool is_turned) {
    if (is_turned) std::swap(rows, columns);
    const ShardTensor whole = randint(ShardSpec(mesh, {2, rows, columns + 3}, {Shard(0)}), -9, 9);
    const ShardTensor view = slice(astype(whole, DType::kFloat32), 2, 1, columns + 1);
    return is_turned ? permute(view, {0, 2, 1}) : view;
  };
  for (int turned = 0; turned < 4; ++turned) {
    const ShardTensor a = drawn(61, 70, turned % 2 == 1);
    const ShardTensor b = drawn(70, 83, turned > 1);
    const ShardTensor exact = matmul(astype(a, DType::kInt32), astype(b, DType::kInt32));
    CHECK(all(matmul(a, b) == exact).item<bool>());
  }
}

TEST_CASE("the gradient of gelu in single precision is that in double") {
  const ShardSpec spec(DeviceMesh(World::alone(), {1}), {3001}, {Replicate()});
  const ShardTensor single =
      linspace(spec, -15, 15, {.dtype = DType::kFloat32}).set_requires_grad(true);
  const ShardTensor wide = astype(single.detach(), DType::kFloat64).set_requires_grad(true);
  (sum(gelu(single)) + sum(gelu(wide))).backward();
  CHECK(max(abs(single.grad() - wide.grad())).item<double>() < 5e-7);
}

TEST_CASE("a large transform has NumPy's sign, on slabs and pencils", "[ranks]") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1, world.size() == 4 ? 2 : 1}, on_backend());
    for (const Shape& shape : {Shape{37, 50, 70}, Shape{1, 1, 10007}, Shape{2, 1, 9000}}) {
      const Shape mode = {shape[0] - 1, shape[1] / 3, 5};
      const auto wave = [&](const Shape& i) {
        double turns = 0;
        for (int dim = 0; dim < 3; ++dim)
          turns += static_cast<double>(mode[dim] * i[dim] % shape[dim]) /
                   static_cast<double>(shape[dim]);
        return std::polar(1.0, 2 * std::numbers::pi * turns);
      };
      const ShardTensor x =
          from_function<std::complex<double>>(ShardSpec(mesh, shape, {Shard(2), Shard(1)}), wave);
      const ShardTensor spectrum = fftn(x, {.norm = FftNorm::kForward});
      const ShardTensor peak =
          from_function<double>(spectrum.spec(), [&](const Shape& i) { return i == mode; });
      set_context(to_string(x));
      EXPECT(max(abs(spectrum - peak)).item<double>() < 1e-13);
      EXPECT(max(abs(irfftn(rfftn(real(x)), {.n = shape}) - real(x))).item<double>() < 1e-12);
    }
  });
}

TEST_CASE("real transforms whose lengths have a large prime factor match the plain sum") {
  const DeviceMesh mesh(World::alone(), {1});
  for (const int64_t n : {68, 85, 456, 19 * 17, 61 * 9, 816}) {
    for (const int dim : {0, 1}) {
      CAPTURE(n, dim);
      const auto sample = [](int64_t line, int64_t i) {
        return std::sin(0.37 * static_cast<double>(i * i + line));
      };
      const auto spec = [&](int64_t length) {
        return ShardSpec(mesh, dim == 0 ? Shape{length, 3} : Shape{3, length}, {Replicate()});
      };
      const ShardTensor x = from_function<double>(
          spec(n), [&](const Shape& i) { return sample(i[1 - dim], i[dim]); });
      const ShardTensor spectrum =
          from_function<std::complex<double>>(spec(n / 2 + 1), [&](const Shape& k) {
            std::complex<double> total;
            for (int64_t i = 0; i < n; ++i)
              total += sample(k[1 - dim], i) *
                       std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(i * k[dim] % n) /
                                           static_cast<double>(n));
            return total;
          });
      CHECK(max(abs(rfft(x, {.dim = dim}) - spectrum)).item<double>() < 1e-11);
      CHECK(max(abs(rfft(astype(x, DType::kFloat32), {.dim = dim}) - spectrum)).item<double>() <
            1e-4);
      // The imaginary parts of the first and the middle frequency do not count.
      for (const int64_t bin : {int64_t{0}, n % 2 == 0 ? n / 2 : 0})
        slice(spectrum, dim, bin, bin + 1) += std::complex(0.0, 1.0);
      CHECK(max(abs(irfft(spectrum, {n, dim}) - x)).item<double>() < 1e-13);
      CHECK(max(abs(irfft(astype(spectrum, DType::kComplex64), {n, dim}) - x)).item<double>() <
            1e-5);
    }
  }
}

}  // namespace
}  // namespace shardtensor::test
