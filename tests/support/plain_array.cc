#include "tests/support/plain_array.h"

#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/window_fetcher.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "shardtensor/base/util/thread_context.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

struct Step {
  int a;
  double slope_a;
  int b;
  double slope_b;
};

thread_local std::vector<Step> steps;

Real recorded(double value, const Real& a, double slope_a, const Real& b = {}, double slope_b = 0) {
  Real result = value;
  result.step = static_cast<int>(steps.size());
  steps.push_back({a.step, slope_a, b.step, slope_b});
  return result;
}

// The slope of the weighted sum of the results with respect to each step.
Values slopes_of(const Array& result, const Values& weights) {
  Values slopes(steps.size());
  for (size_t i = 0; i < weights.size(); ++i) slopes[result.values[i].step] += weights[i];
  for (size_t step = steps.size() - 1; step > 0; --step) {
    slopes[steps[step].a] += slopes[step] * steps[step].slope_a;
    slopes[steps[step].b] += slopes[step] * steps[step].slope_b;
  }
  return slopes;
}

// Exact in float32.
Values draw(int64_t count, Random& random, bool is_coarse) {
  Values values(count);
  for (double& value : values)
    value = is_coarse ? random.between(-2, 2) : random.between(-1024, 1024) / 1024.0;
  return values;
}

// Sometimes in column-major memory.
ShardTensor placed(const Values& values, const ShardSpec& spec, DType dtype, Random& random) {
  const Shape strides = internal::compact_strides(spec.shape());
  const auto value_at = [&](const Shape& i) { return values[internal::dot(i, strides)]; };
  ShardTensor x = dtype == DType::kFloat32 ? from_function<float>(spec, value_at)
                                           : from_function<double>(spec, value_at);
  if (!random.chance(20)) return x;
  return from_local(x.local().transpose(0, -1).clone().transpose(0, -1), spec);
}

void expect_close(const char* what, const ShardTensor& got, const Values& expected) {
  if (!got.mesh().is_member()) return;
  const Values values = values_in(got);
  double scale = 1;
  for (const double value : expected)
    scale = std::isinf(value) ? scale : std::max(scale, std::abs(value));
  const double tolerance = scale * (got.dtype() == DType::kFloat32 ? 3e-5 : 1e-12);
  const auto [ours, theirs] = std::ranges::mismatch(
      values, expected, [&](double a, double b) { return a == b || std::abs(a - b) <= tolerance; });
  record(ours == values.end(), __FILE__, __LINE__,
         ours == values.end()
             ? ""
             : std::string(what) + " has " + std::to_string(*ours) + " for " +
                   std::to_string(*theirs) + " at " + std::to_string(ours - values.begin()));
}

}  // namespace

Real operator+(const Real& a, const Real& b) { return recorded(a.value + b.value, a, 1, b, 1); }
Real operator-(const Real& a, const Real& b) { return recorded(a.value - b.value, a, 1, b, -1); }
Real operator*(const Real& a, const Real& b) {
  return recorded(a.value * b.value, a, b.value, b, a.value);
}
Real operator/(const Real& a, const Real& b) {
  return recorded(a.value / b.value, a, 1 / b.value, b, -a.value / b.value / b.value);
}
Real exp(const Real& x) { return recorded(std::exp(x.value), x, std::exp(x.value)); }
Real sqrt(const Real& x) {
  return recorded(std::sqrt(x.value), x, x.value > 0 ? 0.5 / std::sqrt(x.value) : 0);
}

void expect_match(const Trial& trial, const std::vector<ShardSpec>& specs, DType dtype,
                  Random& random) {
  steps.assign(1, {});
  Tensors tensors;
  Arrays arrays;
  std::string context;
  for (const ShardSpec& spec : specs) {
    const Values values = draw(spec.shape().numel(), random, trial.is_coarse);
    tensors.push_back(placed(values, spec, dtype, random)
                          .set_requires_grad(tensors.empty() || random.chance(85)));
    std::ranges::transform(values, arrays.emplace_back(spec.shape()).values.begin(),
                           [](double value) { return recorded(value, {}, 0); });
    context += "\n" + to_string(tensors.back());
  }
  set_context(context);
  const Array expected = trial.plain(arrays);
  const ShardTensor result = trial.ours(tensors);
  EXPECT_EQ(result.dtype(), dtype);
  EXPECT_EQ(result.shape(), expected.shape);
  if (result.shape() != expected.shape) return;
  Values values;
  for (const Real& number : expected.values) values.push_back(number.value);
  expect_close("the result", result, values);

  const Values weights = draw(expected.shape.numel(), random, /*is_coarse=*/false);
  result.backward(placed(weights, result.spec(), dtype, random));
  const Values slopes = slopes_of(expected, weights);
  for (size_t input = 0; input < specs.size(); ++input) {
    if (!tensors[input].requires_grad()) continue;
    values.clear();
    for (const Real& number : arrays[input].values) values.push_back(slopes[number.step]);
    expect_close(("gradient " + std::to_string(input)).c_str(), tensors[input].grad(), values);
  }
}

Sweep::Sweep(const World& world, uint64_t seed)
    : random(seed * 100 + world.size()), world_(world) {}

void Sweep::repeat(int trials, const std::function<void()>& fn) {
  const char* effort = std::getenv("SHARDTENSOR_TEST_EFFORT");
  for (int trial = 0; trial < trials * (effort != nullptr ? std::stoi(effort) : 1); ++trial) {
    if (trial % 10 == 0) {
      side_ = Arrangement::random_mesh(random, world_.size());
      mesh_ = side_.mesh(world_, backend());
    }
    fn();
  }
}

ShardSpec Sweep::spec(const Shape& shape) {
  side_.place_at_random(random, shape, /*allows_partial=*/random.chance(10));
  return side_.spec(*mesh_);
}

void Sweep::expect_match(const Trial& trial, const std::vector<Shape>& shapes) {
  std::vector<ShardSpec> specs;
  specs.reserve(shapes.size());
  for (const Shape& shape : shapes) specs.push_back(spec(shape));
  // Parameters mostly are.
  for (size_t input = random.chance(50) ? 1 : specs.size(); input < specs.size(); ++input)
    specs[input] = ShardSpec(*mesh_, shapes[input], std::vector(side_.grid.size(), Replicate()));
  const internal::ScopedValue<int64_t> tiles(internal::thread_context.tile_limit,
                                             random.pick<int64_t>({3, 20, INT64_MAX}));
  test::expect_match(trial, specs, random.chance(50) ? DType::kFloat32 : DType::kFloat64, random);
}

}  // namespace shardtensor::test
