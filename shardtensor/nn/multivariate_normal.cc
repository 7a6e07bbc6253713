#include "shardtensor/nn/multivariate_normal.h"

#include <cmath>
#include <numbers>

#include "shardtensor/core/align.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

int64_t last_extent(const ShardTensor& x) { return x.ndim() > 0 ? x.shape()[x.ndim() - 1] : -1; }

bool has_square_matrices(const ShardTensor& x, int64_t n) {
  return x.ndim() >= 2 && last_extent(x) == n && x.shape()[x.ndim() - 2] == n;
}

ShardTensor log_determinant(const ShardTensor& triangular) {
  const ShardTensor entries = diagonal(triangular, 0, -2, -1);
  return sum(log(abs(converted_to(entries, at_least_single(entries.dtype())))), -1);
}

ShardTensor times_vectors(const ShardTensor& matrices, const ShardTensor& vectors) {
  const autocast off(DType::kFloat32);
  return einsum("...ij,...j->...i", {matrices, vectors});
}

}  // namespace

MultivariateNormal::MultivariateNormal(const ShardTensor& mean, const ShardTensor& covariance) {
  const std::array operands = {mean, covariance};
  const OperatorCall call("MultivariateNormal", operands);
  const int64_t n = last_extent(mean);
  if (n < 1 || !has_square_matrices(covariance, n))
    throw_invalid_argument("the mean has to be [batch..., n], and the covariance [batch..., n, n]");
  const no_grad guard;
  const DType dtype = at_least_single(real_result_type(operands));
  const auto stored = [&](const char* name, const ShardTensor& x) {
    return register_buffer(
        name, astype(reshard_if_needed(x, replicated_spec(x.mesh(), x.shape())), dtype));
  };
  const ShardTensor factor = cholesky(astype(covariance, DType::kFloat64));
  mean_ = stored("mean", mean);
  scale_tril_ = stored("scale_tril", factor);
  whitening_ =
      stored("whitening", solve_triangular(factor, eye(replicated_spec(mean.mesh(), {n, n}))));
}

ShardTensor MultivariateNormal::sample(const ShardSpec& spec) const {
  const OperatorCall call("MultivariateNormal::sample", mean_);
  const Shape factors = scale_tril_.shape();
  if (spec.mesh() != mean_.mesh() || !broadcasts_to(mean_.shape(), spec.shape()) ||
      !broadcasts_to(std::vector(factors.begin(), factors.end() - 1), spec.shape()) ||
      spec.shape()[spec.shape().size() - 1] != last_extent(mean_))
    throw_invalid_argument("%s has to be on its mesh, and end in its batch and length",
                           to_string(spec));
  return reshard_if_needed(
      mean_ + times_vectors(scale_tril_, normal(without_partial(spec), {.dtype = mean_.dtype()})),
      spec);
}

ShardTensor MultivariateNormal::squared_distance(const char* name, const ShardTensor& x) const {
  if (last_extent(x) != last_extent(mean_))
    fail_argument("%s: got %s; pass vectors of length %d", name, to_string(x), last_extent(mean_));
  const ShardTensor white = times_vectors(whitening_, to_mesh(x, mean_.mesh()) - mean_);
  return sum(pow(white, 2), -1);
}

ShardTensor MultivariateNormal::log_prob(const ShardTensor& x) const {
  const double constant = static_cast<double>(last_extent(mean_)) * std::log(2 * std::numbers::pi);
  const ShardTensor distance = squared_distance("MultivariateNormal::log_prob", x);
  return -0.5 * (distance + constant) - log_determinant(scale_tril_);
}

ShardTensor MultivariateNormal::kl_divergence_of(const ShardTensor& mean,
                                                 const ShardTensor& scale) const {
  constexpr const char* kName = "MultivariateNormal::kl_divergence_of";
  const int64_t n = last_extent(mean_);
  if (!has_square_matrices(scale, n))
    fail_argument("%s: the scale is %s; pass %dx%d matrices", kName, to_string(scale), n, n);
  const ShardTensor distance = squared_distance(kName, mean);
  const ShardTensor here = to_mesh(scale, mean_.mesh());
  const autocast off(DType::kFloat32);
  const ShardTensor trace = sum(pow(matmul(whitening_, here), 2), {-2, -1});
  const ShardTensor volume = log_determinant(here);
  return 0.5 * (trace + distance - n) + log_determinant(scale_tril_) - volume;
}

}  // namespace shardtensor::nn
