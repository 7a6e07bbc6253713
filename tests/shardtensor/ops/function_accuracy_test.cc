// These tests compare elementwise functions and their derivatives with long double, and with the
// special cases of the Python array API standard.

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <complex>
#include <numbers>

#include "tests/support/exact.h"

namespace shardtensor::test {
namespace {

using RealFunction = ShardTensor (*)(const ShardTensor&, const ShardTensor&);

struct Analytic {
  const char* name;
  RealFunction function;
  long double (*exact)(long double);
};

long double exact_sigmoid(long double x) { return 1 / (1 + expl(-x)); }

// Even in long double, the tail would magnify the rounding of x / sqrt(2) to an ulp of a double.
long double exact_normal_cdf(long double x) {
  if (x > -6) return erfcl(-x / std::numbers::sqrt2_v<long double>) / 2;
  // This is Laplace's continued fraction, with the square split so that its larger part is exact.
  long double fraction = -x;
  for (int depth = 60; depth > 0; --depth) fraction = -x + depth / fraction;
  const long double high = static_cast<float>(std::max(x, -1e3L));
  return expl(-high * high / 2) * expl(-(x - high) * (x + high) / 2) / fraction /
         sqrtl(2 * std::numbers::pi_v<long double>);
}

long double exact_gelu_tanh_gate(long double x) {
  return exact_sigmoid(sqrtl(8 / std::numbers::pi_v<long double>) * (x + 0.044715L * x * x * x));
}

ShardTensor tanh_form_of_gelu(const ShardTensor& x, const ShardTensor& out) {
  return gelu_tanh(x, out);
}

// The exponents are exact in float32.
template <int kEighths>
Analytic power_in_eighths(const char* name) {
  return {name, [](const ShardTensor& x, const ShardTensor&) { return pow(x, kEighths / 8.0); },
          [](long double x) { return powl(x, kEighths / 8.0L); }};
}

std::vector<Analytic> analytic_functions() {
  return {{"sqrt", shardtensor::sqrt, sqrtl},
          {"exp", shardtensor::exp, expl},
          {"expm1", shardtensor::expm1, expm1l},
          {"log", shardtensor::log, logl},
          {"log1p", shardtensor::log1p, log1pl},
          {"log2", shardtensor::log2, log2l},
          {"log10", shardtensor::log10, log10l},
          {"sin", shardtensor::sin, sinl},
          {"cos", shardtensor::cos, cosl},
          {"tan", shardtensor::tan, tanl},
          {"asin", shardtensor::asin, asinl},
          {"acos", shardtensor::acos, acosl},
          {"atan", shardtensor::atan, atanl},
          {"sinh", shardtensor::sinh, sinhl},
          {"cosh", shardtensor::cosh, coshl},
          {"tanh", shardtensor::tanh, tanhl},
          {"asinh", shardtensor::asinh, asinhl},
          {"acosh", shardtensor::acosh, acoshl},
          {"atanh", shardtensor::atanh, atanhl},
          {"erf", shardtensor::erf, erfl},
          {"sigmoid", sigmoid, exact_sigmoid},
          {"softplus", softplus, [](long double x) { return x > 50 ? x : log1pl(expl(x)); }},
          {"silu", silu, [](long double x) { return x < -1e4 ? -0.0L : x * exact_sigmoid(x); }},
          {"gelu", gelu, [](long double x) { return x < -1e3 ? -0.0L : x * exact_normal_cdf(x); }},
          {"gelu_tanh", tanh_form_of_gelu,
           [](long double x) { return x < -1e3 ? -0.0L : x * exact_gelu_tanh_gate(x); }},
          power_in_eighths<-511>("pow -63.875"),
          power_in_eighths<-504>("pow -63"),
          power_in_eighths<-32>("pow -4"),
          power_in_eighths<-31>("pow -3.875"),
          power_in_eighths<-24>("pow -3"),
          power_in_eighths<-4>("pow -0.5"),
          power_in_eighths<3>("pow 0.375"),
          power_in_eighths<12>("pow 1.5"),
          power_in_eighths<24>("pow 3"),
          power_in_eighths<31>("pow 3.875"),
          power_in_eighths<56>("pow 7"),
          power_in_eighths<64>("pow 8"),
          power_in_eighths<88>("pow 11"),
          power_in_eighths<511>("pow 63.875"),
          power_in_eighths<512>("pow 64"),
          {"pow 0.5", [](const ShardTensor& x, const ShardTensor&) { return pow(x, 0.5); },
           [](long double x) { return powl(x, 0.5L); }}};
}

// The operands cover every magnitude, the tails in which results become subnormal, and the zeros of
// the circular functions.
Values awkward_operands() {
  Random random(4);
  const auto fraction = [&] { return random.between(-1000000000, 1000000000) * 1e-9; };
  Values values;
  for (int i = 0; i < 500; ++i) {
    values.push_back(std::ldexp(fraction(), random.between(-20, 17)));
    values.push_back(std::ldexp(fraction(), random.between(-150, 128)));
    values.push_back(std::ldexp(fraction(), random.between(-1074, 1023)));
    for (const double reach : {1, 4, 15, 40, 110}) values.push_back(reach * fraction());
    for (const double tail : {-10.2, -13.5, -21.2, -38.0, -95.0, -725.0})
      values.push_back(tail * (1 + fraction() / 12));
    values.push_back(random.between(-25000, 25000) * std::numbers::pi / 2);
  }
  return values;
}

TEST_CASE("real functions are within 8 ulps, wherever an element stands", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const ShardTensor x = along(mesh, awkward_operands(), dtype);
      const Values operands = values_in(x);
      for (const auto& [name, function, exact] : analytic_functions()) {
        const Values got = values_in(function(x, {}));
        double worst = 0;
        for (size_t i = 0; i < got.size(); ++i) {
          const double error = ulps_between(got[i], exact(operands[i]), dtype);
          if (error <= worst) continue;
          worst = error;
          set_context(absl::StrFormat("%s of %s %a, by %g ulps", name, to_string(dtype),
                                      operands[i], error));
        }
        EXPECT(worst < 8);
        EXPECT_SAME(values_in(function(slice(x, 0, 3, kEnd), {})),
                    Values(got.begin() + 3, got.end()));
      }
    }
  });
}

TEST_CASE("whole powers are exact where they can be, among any other exponents", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const ShardTensor bases = along(mesh, {10, -3, 2, -0.5, 1, NAN, 0, -2, 7, -1}, dtype);
      const ShardTensor powers = along(mesh, {10, 15, -64, -9, 0.3, 0, -1, 0.5, 1, 1001}, dtype);
      EXPECT_SAME(values_in(pow(bases, powers)),
                  {1e10, -14348907, 0x1p-64, -512, 1, 1, HUGE_VAL, NAN, 7, -1});
    }
  });
}

TEST_CASE("gelu keeps its digits in the tail", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    EXPECT_ULPS(gelu(along(mesh, {-7.7})), {-5.2385576e-14}, 8);
  });
}

TEST_CASE("zeros, infinities and NaN give their exact results, with their signs",
          "[ranks][devices]") {
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : kFloatDTypes) {
      const Values operands = {0.0, -0.0, HUGE_VAL, -HUGE_VAL, NAN};
      const ShardTensor x = along(mesh, operands, dtype);
      for (const auto& [name, function, exact] : analytic_functions()) {
        set_context(std::string(name) + " of " + to_string(dtype));
        Values expected;
        for (const double operand : operands)
          expected.push_back(static_cast<double>(exact(operand)));
        EXPECT_SAME(values_in(function(x, {})), rounded_to(dtype, expected));
      }
    }
  });
}

TEST_CASE("functions reach the ends of their ranges, and never pass them", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    constexpr double kPi = std::numbers::pi;
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      set_context(to_string(dtype));
      const auto at = [&](RealFunction function, const Values& operands) {
        return values_in(function(along(mesh, operands, dtype), {}));
      };
      EXPECT_SAME(at(cos, {0, 1e-9, kPi, -kPi, 2 * kPi}), {1, 1, -1, -1, 1});
      EXPECT_SAME(at(sin, {kPi / 2, -kPi / 2, 3 * kPi / 2}), {1, -1, -1});
      EXPECT_SAME(at(log, {1, -1}), {0, NAN});
      EXPECT_SAME(at(log1p, {-1, -2}), {-HUGE_VAL, NAN});
      EXPECT_SAME(at(asin, {1, -1, 1.5}), rounded_to(dtype, {kPi / 2, -kPi / 2, NAN}));
      EXPECT_SAME(at(acos, {1, -1, -1.5}), rounded_to(dtype, {0, kPi, NAN}));
      EXPECT_SAME(at(atan, {1, -1}), rounded_to(dtype, {kPi / 4, -kPi / 4}));
      EXPECT_SAME(at(tanh, {20, -20}), {1, -1});
      EXPECT_SAME(at(expm1, {-50}), {-1});
      for (const RealFunction function : {gelu, silu, softplus})
        EXPECT_SAME(at(function, {40}), {40});

      // The operands lie around the peaks of the circular functions, and go on to where the others
      // level off.
      Values operands;
      for (int turns = -40; turns <= 40; ++turns) {
        for (int step = 0; step < 12; ++step)
          operands.push_back(turns * kPi / 2 + 3.16e-3 * std::pow(-0.3, step));
      }
      const auto is_within = [&](RealFunction function, double low, double high) {
        return std::ranges::all_of(at(function, operands),
                                   [&](double y) { return y >= low && y <= high; });
      };
      EXPECT(is_within(sin, -1, 1) && is_within(cos, -1, 1) && is_within(tanh, -1, 1));
      EXPECT(is_within(sigmoid, 0, 1) && is_within(expm1, -1, HUGE_VAL));
      EXPECT(is_within(softplus, 0, HUGE_VAL) && is_within(shardtensor::exp, 0, HUGE_VAL));
    }
    EXPECT_SAME(values_in(acos(cos(along(mesh, {3.16e-6})))), {0});
  });
}

TEST_CASE("derivatives keep their digits where a plain formula would lose them",
          "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto check = [&](RealFunction function, long double (*slope)(long double),
                           const Values& at, DType dtype, double ulps) {
      const ShardTensor x = along(mesh, at, dtype).set_requires_grad(true);
      function(x, {}).backward(full(x.spec(), 1, dtype));
      Values expected = values_in(x);
      set_context(to_string(dtype) + " from " + std::to_string(at[0]));
      for (double& value : expected) value = static_cast<double>(slope(value));
      EXPECT_ULPS(x.grad(), expected, ulps);
    };
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
      // The derivative of a half is computed in float32, and rounded once.
      const double ulps = dtype == DType::kFloat32 ? 8 : 0.51;
      const Values near_one = {dtype == DType::kFloat32 ? 0.99987 : 0.97, -0.93, 0.99};
      check(asin, [](long double x) { return 1 / sqrtl(1 - x * x); }, near_one, dtype, ulps);
      check(acos, [](long double x) { return -1 / sqrtl(1 - x * x); }, near_one, dtype, ulps);
      check(atanh, [](long double x) { return 1 / (1 - x * x); }, near_one, dtype, ulps);
      check(atan, [](long double x) { return 1 / (1 + x * x); }, {300, -1000}, dtype, ulps);
      check(
          asinh, [](long double x) { return 1 / sqrtl(x * x + 1); }, {3000, -9000, 0}, dtype, ulps);
      check(
          acosh, [](long double x) { return 1 / sqrtl(x * x - 1); }, {3001, 9000, 1.01}, dtype,
          ulps);
      check(
          erf, [](long double x) { return 2 * std::numbers::inv_sqrtpi * expl(-x * x); },
          {1.9, -1.7}, dtype, ulps);
      check(
          silu, [](long double x) { return exact_sigmoid(x) * (1 + x * exact_sigmoid(-x)); },
          {-3, -9, 5, 0, -80}, dtype, ulps);
      check(
          gelu,
          [](long double x) {
            return exact_normal_cdf(x) +
                   x * expl(-x * x / 2) / sqrtl(2 * std::numbers::pi_v<long double>);
          },
          {-7.7, -4.3, -12.1, 2}, dtype, ulps);
      check(
          tanh_form_of_gelu,
          [](long double x) {
            const long double growth =
                sqrtl(8 / std::numbers::pi_v<long double>) * (x + 3 * 0.044715L * x * x * x);
            return exact_gelu_tanh_gate(x) * (1 + growth * exact_gelu_tanh_gate(-x));
          },
          {-2.1, -4.3, -9.8, -10.3, 0.3, 2, 11}, dtype, ulps);
    }
    for (const RealFunction function : {gelu, silu, softplus}) {
      const ShardTensor x = along(mesh, {HUGE_VAL, -HUGE_VAL}).set_requires_grad(true);
      function(x, {}).backward(full(x.spec(), 1.0F));
      EXPECT_EQ(values_in(x.grad()), {1, 0});
    }
  });
}

TEST_CASE("complex functions have their special cases, and do not overflow on the way",
          "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const auto number = [&](double re, double im) {
      return complex(along(mesh, {re}, DType::kFloat64), along(mesh, {im}, DType::kFloat64));
    };
    const auto parts = [](const ShardTensor& z) { return concatenate({real(z), imag(z)}, 0); };
    const double root_half = std::sqrt(0.5);
    EXPECT_ULPS(parts(expm1(number(HUGE_VAL, 0))), {HUGE_VAL, 0}, 0);
    EXPECT_ULPS(parts(expm1(number(-HUGE_VAL, HUGE_VAL))), {-1, 0}, 0);
    EXPECT_ULPS(parts(expm1(number(NAN, 0))), {NAN, 0}, 0);
    EXPECT_ULPS(real(expm1(number(710, 1.5))), {static_cast<double>(expl(710) * cosl(1.5L))}, 8);
    EXPECT_ULPS(parts(log1p(number(DBL_MAX, DBL_MAX))),
                {std::log(DBL_MAX) + std::numbers::ln2 / 2, std::numbers::pi / 4}, 8);
    EXPECT_ULPS(parts(sign(number(DBL_MAX, -DBL_MAX))), {root_half, -root_half}, 8);
    EXPECT_ULPS(parts(sign(number(DBL_TRUE_MIN, DBL_TRUE_MIN))), {root_half, root_half}, 8);
    EXPECT_ULPS(parts(number(1e308, 1e308) / number(1e308, -1e308)), {0, 1}, 8);
    EXPECT_ULPS(parts(number(1, -2) / number(0, 0)), {HUGE_VAL, -HUGE_VAL}, 0);
    EXPECT_ULPS(parts(pow(number(1e200, 1e200), -2)), {0, 0}, 0);
    EXPECT_ULPS(abs(number(3e200, -4e200)), {5e200}, 8);
  });
}

TEST_CASE("a complex quotient is accurate, and has the same bits wherever it stands", "[devices]") {
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {1}, on_backend());
    Random random(6);
    for (const auto& [dtype, huge] :
         {std::pair(DType::kFloat32, 0x1p127), {DType::kFloat64, 0x1p1023}}) {
      std::array<Values, 4> parts;
      for (int i = 0; i < 100; ++i) {
        for (Values& part : parts)
          part.push_back(random.between(-1023, 1023) / 512.0 * (i % 37 == 5 ? huge : 1));
      }
      const ShardTensor a = complex(along(mesh, parts[0], dtype), along(mesh, parts[1], dtype));
      const ShardTensor b = complex(along(mesh, parts[2], dtype), along(mesh, parts[3], dtype));
      const Values re = values_in(real(a / b));
      const Values im = values_in(imag(a / b));
      for (int i = 0; i < 100; ++i) {
        using Wide = std::complex<long double>;
        const Wide exact = Wide(parts[0][i], parts[1][i]) / Wide(parts[2][i], parts[3][i]);
        EXPECT(std::abs(Wide(re[i], im[i]) - exact) < 4 * ulp_at(std::abs(exact), dtype));
        const ShardTensor alone = slice(a, 0, i, i + 1) / slice(b, 0, i, i + 1);
        EXPECT_SAME(values_in(concatenate({real(alone), imag(alone)}, 0)), {re[i], im[i]});
      }
    }
  });
}

TEST_CASE("uniform stays below its upper end in every dtype", "[ranks][devices]") {
  on_ranks({1, 3}, [](World& world) {
    const ShardSpec spec(DeviceMesh(world, {-1}, on_backend()), {2000}, {Shard(0)});
    for (const DType dtype : kFloatDTypes) {
      // The dtype has just four values in this range.
      const double step = ulp_at(1, dtype);
      for (const double low : {1.0, -1 - 4 * step}) {
        const ShardTensor x = uniform(
            spec, {.low = low, .high = low + 4 * step, .dtype = dtype, .generator = Generator(1)});
        EXPECT_EQ(min(x).item<double>(), low);
        EXPECT_EQ(max(x).item<double>(), low + 3 * step);
      }
    }
  });
}

}  // namespace
}  // namespace shardtensor::test
