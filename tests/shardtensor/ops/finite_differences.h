#pragma once

#include <cmath>

#include "tests/support/plain_array.h"
#include "tests/support/values.h"

namespace shardtensor::test {

/// Compares the gradient, the tangent and a product with the Hessian of `sum(|fn(inputs)|^2)` with
/// central differences along one direction. The inputs are float64 or complex128.
inline void expect_derivatives_match_differences(const TensorFunction& fn, const Tensors& inputs) {
  const auto loss = [&](const Tensors& in) {
    const ShardTensor y = fn(in);
    return sum(real(y * conj(y)));
  };
  Tensors directions;
  directions.reserve(inputs.size());
  for (const ShardTensor& input : inputs) directions.push_back(cos(3 * input + 1));
  const auto along_directions = [&](const Tensors& slopes) {
    ShardTensor total = sum(real(slopes[0] * conj(directions[0])));
    for (size_t i = 1; i < slopes.size(); ++i)
      total = total + sum(real(slopes[i] * conj(directions[i])));
    return total;
  };
  const auto moved_by = [&](double step) {
    Tensors moved;
    moved.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      moved.push_back((inputs[i] + step * directions[i]).set_requires_grad());
    return moved;
  };
  const auto slope_at = [&](const Tensors& at) {
    return along_directions(grad(loss(at), at, {.create_graph = true}));
  };
  constexpr double kStep = 1e-5;
  const Tensors here = moved_by(0);
  const Tensors ahead = moved_by(kStep);
  const Tensors behind = moved_by(-kStep);
  const auto expect_near = [](const ShardTensor& got, const ShardTensor& rise) {
    const double expected = values_in(rise)[0] / (2 * kStep);
    EXPECT(std::abs(values_in(got)[0] - expected) <= 1e-6 * (1 + std::abs(expected)));
  };
  const ShardTensor rise = loss(ahead) - loss(behind);
  const ShardTensor slope = slope_at(here);
  expect_near(slope, rise);
  expect_near(jvp(loss, inputs, directions).tangent, rise);
  expect_near(along_directions(grad(slope, here)), slope_at(ahead) - slope_at(behind));
}

}  // namespace shardtensor::test
