// This file holds layer normalisation and its gradient, one row at a time while the row is in
// cache. Float64 arithmetic keeps a large mean from costing accuracy, and the squares from
// overflowing.

#include <algorithm>
#include <array>
#include <cmath>

#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/float_rows.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

// Returns two sums, to which `terms(i, first, second)` adds. No instruction set changes their
// order.
template <typename Terms>
std::array<double, 2> sum_pairs(int64_t count, const Terms& terms) {
  constexpr int kLanes = 16;
  std::array<double, kLanes> firsts = {};
  std::array<double, kLanes> seconds = {};
  const int64_t bulk = count - count % kLanes;
  for (int64_t start = 0; start < bulk; start += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) terms(start + lane, firsts[lane], seconds[lane]);
  }
  const auto total = [](std::array<double, kLanes> x) {
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
    }
    return x[0];
  };
  std::array sums = {total(firsts), total(seconds)};
  for (int64_t i = bulk; i < count; ++i) terms(i, sums[0], sums[1]);
  return sums;
}

SHARDTENSOR_ALSO_IN_AVX512 void normalize_run(const RowNorm& norm, const double* bias, double eps,
                                              double* variance, int64_t first, int64_t count,
                                              const float* x, float* y) {
  const int64_t width = norm.values.shape()[1];
  const auto terms = static_cast<double>(width);
  const double* weight = norm.weight.elements<double>();
  double* means = norm.mean.elements<double>();
  double* scales = norm.scale.elements<double>();
  for (int64_t row = first; row < first + count; ++row, x += width, y += width) {
    // One of the values is near enough to the mean that the squares about it hardly cancel.
    const double origin = std::isfinite(x[0]) ? x[0] : 0;
    const auto [sum, squares] = sum_pairs(width, [=](int64_t i, double& plain, double& squared) {
      const double deviation = x[i] - origin;
      plain += deviation;
      squared += deviation * deviation;
    });
    const double offset = sum / terms;
    const double mean = means[row] = origin + offset;
    variance[row] = std::max(squares / terms - offset * offset, 0.0);
    const double scale = scales[row] = 1 / std::sqrt(variance[row] + eps);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i)
      y[i] = static_cast<float>((x[i] - mean) * scale * weight[i] + bias[i]);
  }
}

// With z the standardized values and v the weighted gradient, the gradient of a row is
// scale (v - mean(v) - z mean(v z)).
SHARDTENSOR_ALSO_IN_AVX512 void differentiate_run(const RowNorm& norm, int64_t first, int64_t count,
                                                  const float* x, const float* gradient,
                                                  float* of_x, double* of_weight) {
  const int64_t width = norm.values.shape()[1];
  const auto terms = static_cast<double>(width);
  const double* weight = norm.weight.elements<double>();
  const double* means = norm.mean.elements<double>();
  const double* scales = norm.scale.elements<double>();
  double* of_bias = of_weight + width;
  for (int64_t row = first; row < first + count; ++row, x += width, gradient += width) {
    const double mean = means[row];
    const double scale = scales[row];
    const auto [sum, moment] = sum_pairs(width, [=](int64_t i, double& plain, double& with_z) {
      const double g = gradient[i];
      const double product = g * ((x[i] - mean) * scale);
      of_weight[i] += product;
      of_bias[i] += g;
      plain += g * weight[i];
      with_z += product * weight[i];
    });
    if (of_x == nullptr) continue;
    const double offset = sum / terms;
    const double slope = moment / terms * scale;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i)
      of_x[i] =
          static_cast<float>(scale * (gradient[i] * weight[i] - offset - (x[i] - mean) * slope));
    of_x += width;
  }
}

}  // namespace

void normalize_rows(const RowNorm& norm, const Tensor& bias, double eps, const Tensor& out,
                    const Tensor& variance) {
  const int64_t run = FloatRows::per_run(out.shape()[1]);
  parallel_for(out.shape()[0], out.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows x(norm.values);
    const FloatRows y(out);
    for (int64_t first = begin; first < end; first += run) {
      const int64_t count = std::min(run, end - first);
      normalize_run(norm, bias.elements<double>(), eps, variance.elements<double>(), first, count,
                    x.read(first, count), y.place(first));
      y.write(first, count);
    }
  });
}

void differentiate_row_norm(const RowNorm& norm, const Tensor& gradient,
                            const RowNormGradients& into) {
  const int64_t rows = gradient.shape()[0];
  const int64_t width = gradient.shape()[1];
  const int64_t groups = into.parameters.shape()[0];
  const int64_t run = FloatRows::per_run(width);
  parallel_for(groups, gradient.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows x(norm.values);
    const FloatRows of_y(gradient);
    const FloatRows of_x(into.values);
    for (int64_t group = begin; group < end; ++group) {
      double* totals = into.parameters.elements<double>() + group * 2 * width;
      std::fill_n(totals, 2 * width, 0.0);
      const int64_t stop = rows * (group + 1) / groups;
      for (int64_t first = rows * group / groups; first < stop; first += run) {
        const int64_t count = std::min(run, stop - first);
        differentiate_run(norm, first, count, x.read(first, count), of_y.read(first, count),
                          into.values.defined() ? of_x.place(first) : nullptr, totals);
        of_x.write(first, count);
      }
    }
  });
}

}  // namespace shardtensor::internal::cpu
