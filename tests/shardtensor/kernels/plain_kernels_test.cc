// These cases call the kernels that stand in for optional libraries, which a full build would
// otherwise never run.

#include <cmath>
#include <complex>
#include <numbers>
#include <random>

#include "shardtensor/kernels/cpu/line_fft.h"
#include "shardtensor/kernels/cpu/plain_algebra.h"
#include "shardtensor/kernels/portable/philox.h"
#include "tests/support/ranks.h"

namespace shardtensor::test {
namespace {

using internal::Algebra;
using internal::TransformKind;
using internal::TrigKind;
using Number128 = std::complex<double>;
using Numbers128 = std::vector<Number128>;

Numbers128 random_numbers(int64_t count, bool are_real = false) {
  std::mt19937 random(static_cast<uint32_t>(count));
  std::uniform_real_distribution<double> draw(-1, 1);
  Numbers128 numbers(count);
  for (Number128& number : numbers) number = {draw(random), are_real ? 0 : draw(random)};
  return numbers;
}

bool are_within(const Numbers128& got, const Numbers128& expected, double tolerance) {
  return std::ranges::equal(got, expected,
                            [&](Number128 a, Number128 b) { return std::abs(a - b) <= tolerance; });
}

TEST_CASE("Philox gives the known answers that its authors published") {
  CHECK(internal::philox(0, 0, 0) == 0xe169c58d6627e8d5);
  CHECK(internal::philox(UINT64_MAX, UINT64_MAX, UINT64_MAX) == 0x41c83b0e408f276d);
  CHECK(internal::philox(0x85a308d3243f6a88, 0x0370734413198a2e, 0x299f31d0a4093822) ==
        0x94fdccebd16cfe09);
}

// Compares a transform of three strided lines with the matrix whose elements `entry(k, j)` gives.
template <typename Entry>
void check_plain_transform(TransformKind kind, std::optional<TrigKind> trig, int64_t in_length,
                           int64_t out_length, Entry entry) {
  const bool reads_reals = trig || kind == TransformKind::kFromReal;
  const bool writes_reals = trig || kind == TransformKind::kToReal;
  const Numbers128 given = random_numbers(3 * in_length, reads_reals);
  Numbers128 expected(3 * out_length);
  for (int64_t at = 0; at < 3 * out_length; ++at) {
    for (int64_t j = 0; j < in_length; ++j)
      expected[at] += 0.5 * entry(at / 3, j) * given[3 * j + at % 3];
    if (writes_reals) expected[at].imag(0);
  }
  for (const auto& [real, complex, tolerance] :
       {std::tuple(DType::kFloat64, DType::kComplex128, 1e-12),
        std::tuple(DType::kFloat32, DType::kComplex64, 1e-5)}) {
    const Tensor in = from_vector(given, {in_length, 3}).astype(reads_reals ? real : complex);
    const Tensor out = Tensor::empty({out_length, 3}, writes_reals ? real : complex);
    internal::cpu::transform_plainly(kind, trig, out, in, 0, 0.5);
    CHECK(are_within(out.astype(DType::kComplex128).to_vector<Number128>(), expected, tolerance));
  }
}

Number128 turned_by(int64_t steps, int64_t period) {
  return std::polar(1.0, 2 * std::numbers::pi * static_cast<double>(steps % period) /
                             static_cast<double>(period));
}

TEST_CASE("the plain kernel does every kind of transform, of any length") {
  using enum TransformKind;
  for (const int64_t n : {1, 2, 3, 4, 9, 16, 22, 37, 100}) {
    INFO("length " << n);
    const auto forward = [n](int64_t k, int64_t j) { return turned_by(-k * j, n); };
    const auto backward = [n](int64_t k, int64_t j) { return turned_by(k * j, n); };
    check_plain_transform(kForward, {}, n, n, forward);
    check_plain_transform(kBackward, {}, n, n, backward);
    check_plain_transform(kFromReal, {}, n, n / 2 + 1, forward);
    check_plain_transform(kToReal, {}, n / 2 + 1, n, [&](int64_t k, int64_t j) {
      return backward(k, j) * (2 * j % n == 0 ? 1.0 : 2.0);
    });

    // These are SciPy's definitions.
    const auto check = [&](bool is_sine, int type, auto entry) {
      check_plain_transform(kForward, TrigKind{is_sine, type}, n, n, entry);
    };
    for (const bool is_sine : {false, true}) {
      const int64_t shift = is_sine ? 1 : 0;
      const auto wave = [&](int64_t steps, int64_t period) {
        return 2 * (is_sine ? turned_by(steps, period).imag() : turned_by(steps, period).real());
      };
      if (is_sine || n > 1) {
        check(is_sine, 1, [&](int64_t k, int64_t j) {
          return is_sine ? wave((k + 1) * (j + 1), 2 * (n + 1))
                         : wave(k * j, 2 * (n - 1)) / (j == 0 || j == n - 1 ? 2 : 1);
        });
      }
      check(is_sine, 2,
            [&](int64_t k, int64_t j) { return wave((k + shift) * (2 * j + 1), 4 * n); });
      check(is_sine, 3, [&](int64_t k, int64_t j) {
        return wave((2 * k + 1) * (j + shift), 4 * n) / (j == shift * (n - 1) ? 2 : 1);
      });
      check(is_sine, 4,
            [&](int64_t k, int64_t j) { return wave((2 * k + 1) * (2 * j + 1), 8 * n); });
    }
  }
}

std::byte* bytes_at(Numbers128& numbers) { return reinterpret_cast<std::byte*>(numbers.data()); }

// Multiplies compact, column-major matrices. `a` has `m` rows.
Numbers128 matrix_times(const Numbers128& a, int64_t m, const Numbers128& b) {
  const int64_t depth = std::ssize(a) / m;
  Numbers128 c(m * std::ssize(b) / depth);
  for (int64_t at = 0; at < std::ssize(c); ++at) {
    for (int64_t k = 0; k < depth; ++k) c[at] += a[k * m + at % m] * b[at / m * depth + k];
  }
  return c;
}

Numbers128 matrix_transposed(const Numbers128& a, int64_t rows) {
  Numbers128 result(a.size());
  for (int64_t at = 0; at < std::ssize(a); ++at)
    result[at % rows * (std::ssize(a) / rows) + at / rows] = a[at];
  return result;
}

TEST_CASE("the plain product spans blocks, reads transposes, scales and accumulates") {
  constexpr int kRows = 70;
  constexpr int kColumns = 5;
  constexpr int kDepth = 131;
  const Numbers128 a = random_numbers(kRows * kDepth);
  const Numbers128 b = random_numbers(kDepth * kColumns);
  for (const bool is_transposed : {false, true}) {
    for (const bool accumulates : {false, true}) {
      Numbers128 left = is_transposed ? matrix_transposed(a, kRows) : a;
      Numbers128 right = is_transposed ? matrix_transposed(b, kDepth) : b;
      Numbers128 got(2 * kRows * kColumns, accumulates ? 1.0 : std::nan(""));
      internal::cpu::plain_algebra().multiply(
          {.stream = {},
           .dtype = DType::kComplex128,
           .batch = 2,
           .m = kRows,
           .n = kColumns,
           .k = kDepth,
           .a = {bytes_at(left), is_transposed ? kDepth : kRows, 0, is_transposed},
           .b = {bytes_at(right), is_transposed ? kColumns : kDepth, 0, is_transposed},
           .c = {bytes_at(got), kRows, kRows * kColumns},
           .scaling = {3, accumulates}});
      Numbers128 expected;
      for (int index = 0; index < 2; ++index) {
        for (const Number128 term : matrix_times(a, kRows, b))
          expected.push_back(3.0 * term + (accumulates ? 1.0 : 0.0));
      }
      CHECK(are_within(got, expected, 1e-12));
    }
  }
}

TEST_CASE("the plain solvers undo products, and notice matrices that have no factors") {
  constexpr int kSize = 9;
  Algebra& algebra = internal::cpu::plain_algebra();
  int failure = 0;
  const auto system = [&](Numbers128& a, Numbers128& b) {
    return Algebra::Systems{{}, DType::kComplex128, 1,           kSize,
                            2,  bytes_at(a),        bytes_at(b), &failure};
  };
  const Numbers128 x = random_numbers(2 * kSize);
  // The first pivot has to come from another row.
  Numbers128 general = random_numbers(kSize * kSize);
  general[0] = 0;
  Numbers128 sides = matrix_times(general, kSize, x);
  algebra.solve(system(general, sides));
  CHECK((failure == 0 && are_within(sides, x, 1e-12)));

  Numbers128 lower = random_numbers(kSize * kSize);
  for (int j = 0; j < kSize; ++j) {
    std::fill_n(&lower[j * kSize], j, 0);
    lower[j * kSize + j] = 2;
  }
  Numbers128 upper = matrix_transposed(lower, kSize);
  for (Number128& number : upper) number = std::conj(number);
  for (const bool is_upper : {false, true}) {
    sides = matrix_times(is_upper ? upper : lower, kSize, x);
    algebra.solve_triangular(system(is_upper ? upper : lower, sides), is_upper, false);
    CHECK(are_within(sides, x, 1e-12));
  }
  Numbers128 positive = matrix_times(lower, kSize, upper);
  for (int j = 0; j < kSize; ++j) std::fill_n(&positive[j * kSize], j, 0);
  algebra.cholesky(system(positive, sides));
  CHECK((failure == 0 && are_within(positive, lower, 1e-12)));

  for (const auto factorize : {&Algebra::solve, &Algebra::cholesky}) {
    Numbers128 ones(kSize * kSize, 1);
    failure = 0;
    (algebra.*factorize)(system(ones, sides));
    CHECK(failure != 0);
  }
}

}  // namespace
}  // namespace shardtensor::test
