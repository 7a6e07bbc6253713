#pragma once

// The tests of the solvers share one small problem on a grid that is 0 beyond its edges.

#include <cmath>
#include <complex>

#include "tests/support/values.h"

namespace shardtensor::test {

using Complexes = std::vector<std::complex<double>>;

inline Complexes complexes_in(const ShardTensor& x) {
  return x.full_tensor()
      .to(Device::cpu())
      .astype(DType::kComplex128)
      .to_vector<std::complex<double>>();
}

/// Returns `(4 + k) u` minus the four neighbours, plus `drift` times a central difference.
inline ShardTensor grid_operator(const ShardTensor& u, const Operand& k, const Scalar& drift = 0) {
  const ShardTensor padded = pad(u, {1, 1});
  const auto at = [&](int64_t i, int64_t j) {
    return slice(slice(padded, 0, 1 + i, 1 + i + u.shape()[0]), 1, 1 + j, 1 + j + u.shape()[1]);
  };
  return 4 * u + k * u - at(-1, 0) - at(1, 0) - at(0, -1) - at(0, 1) +
         drift * (at(1, 0) - at(-1, 0));
}

/// Returns the norm of `b - grid_operator(x, k, drift)` over that of `b`, by plain loops.
inline double plain_grid_residual(const ShardTensor& x, const ShardTensor& b, double k,
                                  std::complex<double> drift = 0) {
  const Complexes u = complexes_in(x);
  const Complexes source = complexes_in(b);
  const int64_t rows = x.shape()[0];
  const int64_t columns = x.shape()[1];
  const auto at = [&](int64_t i, int64_t j) {
    return i < 0 || i >= rows || j < 0 || j >= columns ? 0 : u[i * columns + j];
  };
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const std::complex<double> product = (4 + k) * at(i, j) - at(i - 1, j) - at(i + 1, j) -
                                           at(i, j - 1) - at(i, j + 1) +
                                           drift * (at(i + 1, j) - at(i - 1, j));
      error += std::norm(source[i * columns + j] - product);
      size += std::norm(source[i * columns + j]);
    }
  }
  return std::sqrt(error / size);
}

inline ShardTensor seeded_field(const ShardSpec& spec, uint64_t seed,
                                DType dtype = DType::kFloat64) {
  return normal(spec, {.dtype = dtype, .generator = Generator(seed)});
}

inline ShardSpec grid_spec(const World& world, const Shape& shape = {5, 4}) {
  return ShardSpec(DeviceMesh(world, {-1}, on_backend()), shape, {Shard(0)});
}

/// Sets `out` to `grid_operator(u, k)`, and returns it. `u` has a halo.
inline ShardTensor grid_stencil(const ShardTensor& out, const ShardTensor& u, double k) {
  stencil<double>(out, u, [k](At<double> at) {
    return (4 + k) * at(0, 0) - at(-1, 0) - at(1, 0) - at(0, -1) - at(0, 1);
  });
  return out;
}

inline double distance_between(const ShardTensor& a, const ShardTensor& b) {
  const ShardTensor distance = norm(a - b);
  return a.mesh().is_member() ? distance.item<double>() : 0;
}

}  // namespace shardtensor::test
