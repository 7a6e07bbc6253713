#include "shardtensor/kernels/cpu/row_norms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/half_rows.h"
#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/dense_loops.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int64_t kRowLanes = 16;
// A longer row would leave the cache, and is better shared among threads.
constexpr int64_t kLongestNormRow = 1 << 18;
// The rows are cut into parts by their shape alone, so that threads cannot change the bits of the
// parameters' gradients.
constexpr int64_t kLeastRowsPerPart = 64;
constexpr int64_t kMostRowParts = 64;

// This class presents the rows of a tensor as floats, to one thread.
class FloatRows {
 public:
  FloatRows(const Tensor& tensor, int64_t length)
      : data_(tensor.defined() ? static_cast<std::byte*>(tensor.raw_data()) : nullptr),
        dtype_(tensor.dtype()),
        length_(length),
        floats_(is_half(dtype_) ? Buffer(length * int64_t{sizeof(float)}) : Buffer()) {}

  const float* read(int64_t row) const {
    if (is_half(dtype_)) widen_row(dtype_, target(row), stored(row), length_);
    return target(row);
  }

  // Returns where to write a row, which `flush` then stores.
  float* target(int64_t row) const {
    return reinterpret_cast<float*>(is_half(dtype_) ? floats_.data() : stored(row));
  }
  void flush(int64_t row) const {
    if (is_half(dtype_)) narrow_row(dtype_, stored(row), target(row), length_);
  }

 private:
  std::byte* stored(int64_t row) const { return data_ + row * length_ * (is_half(dtype_) ? 2 : 4); }

  std::byte* data_;
  DType dtype_;
  int64_t length_;
  Buffer floats_;
};

template <typename Term>
double row_total(int64_t length, Term term) {
  const int64_t body = length / kRowLanes * kRowLanes;
  double totals[kRowLanes] = {};
  for (int64_t done = 0; done < body; done += kRowLanes) {
#pragma omp simd
    for (int64_t lane = 0; lane < kRowLanes; ++lane) totals[lane] += term(done + lane);
  }
  double total = 0;
  for (int64_t i = body; i < length; ++i) total += term(i);
  for (const double part : totals) total += part;
  return total;
}

// This struct standardises floats. It first subtracts the rounded mean, which is exact where it
// matters, and subtracts the remainder after scaling.
struct RowStandardizer {
  RowStandardizer(double mean, double wide_scale)
      : center(static_cast<float>(mean)),
        scale(static_cast<float>(wide_scale)),
        residual(static_cast<float>((mean - center) * wide_scale)) {}

  float operator()(float value) const { return (value - center) * scale - residual; }

  float center;
  float scale;
  float residual;
};

// Returns the mean, the variance and the scale.
SHARDTENSOR_ALSO_IN_AVX2 std::array<double, 3> normalize_row(float* out, const float* x,
                                                             const float* weight, const float* bias,
                                                             int64_t length, double eps) {
  const auto count = static_cast<double>(length);
  const double mean = row_total(length, [=](int64_t i) { return double{x[i]}; }) / count;
  const double variance =
      row_total(length, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / count;
  const double scale = 1 / std::sqrt(variance + eps);
  const RowStandardizer standard(mean, scale);
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) out[i] = standard(x[i]) * weight[i] + bias[i];
  return {mean, variance, scale};
}

// `totals` has the weight's gradient and then the bias's. `of_x` may be null.
SHARDTENSOR_ALSO_IN_AVX2 void normalize_row_backward(float* of_x, double* totals, const float* x,
                                                     const float* weight, const float* gradient,
                                                     int64_t length, double mean, double scale) {
  const RowStandardizer standard(mean, scale);
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) {
    totals[i] += standard(x[i]) * gradient[i];
    totals[length + i] += gradient[i];
  }
  if (of_x == nullptr) return;
  const auto against = [&](double total) {
    return static_cast<float>(-(total / static_cast<double>(length) * scale));
  };
  const float offset =
      against(row_total(length, [=](int64_t i) { return double{gradient[i] * weight[i]}; }));
  const float slope = against(row_total(
      length, [=](int64_t i) { return double{standard(x[i]) * gradient[i] * weight[i]}; }));
#pragma omp simd
  for (int64_t i = 0; i < length; ++i)
    of_x[i] = standard(x[i]) * slope + gradient[i] * weight[i] * standard.scale + offset;
}

// Returns the largest value, or 0 if that is not finite. A NaN spreads through the total instead.
inline float softmax_shift(const float* x, int64_t length) {
  float most = -std::numeric_limits<float>::infinity();
  float highest[kRowLanes];
  std::fill_n(highest, kRowLanes, most);
  const int64_t body = length / kRowLanes * kRowLanes;
  for (int64_t done = 0; done < body; done += kRowLanes) {
#pragma omp simd
    for (int64_t lane = 0; lane < kRowLanes; ++lane)
      highest[lane] = highest[lane] > x[done + lane] ? highest[lane] : x[done + lane];
  }
  for (int64_t i = body; i < length; ++i) most = std::max(most, x[i]);
  for (const float part : highest) most = std::max(most, part);
  return std::isfinite(most) ? most : 0;
}

SHARDTENSOR_ALSO_IN_AVX2 void softmax_of_row(float* out, const float* x, int64_t length,
                                             bool is_log, DenseLoop exponential) {
  const float shift = softmax_shift(x, length);
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) out[i] = x[i] - shift;
  const std::array<const void*, 1> operands = {out};
  exponential(length, out, operands.data());
  const double total = row_total(length, [=](int64_t i) { return double{out[i]}; });
  const auto of_row = static_cast<float>(is_log ? std::log(total) : total);
  if (is_log) {
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[i] = x[i] - shift - of_row;
  } else {
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[i] /= of_row;
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void softmax_of_row_backward(float* of_x, const float* y,
                                                      const float* gradient, int64_t length,
                                                      bool is_log, DenseLoop exponential) {
  if (is_log) {
    const auto total =
        static_cast<float>(row_total(length, [=](int64_t i) { return double{gradient[i]}; }));
    const std::array<const void*, 1> operands = {y};
    exponential(length, of_x, operands.data());
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) of_x[i] = gradient[i] - of_x[i] * total;
    return;
  }
  const auto total =
      static_cast<float>(row_total(length, [=](int64_t i) { return double{gradient[i] * y[i]}; }));
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) of_x[i] = gradient[i] * y[i] - y[i] * total;
}

}  // namespace

bool suits_row_norms(DType dtype, int64_t length) {
  return (dtype == DType::kFloat32 || is_half(dtype)) && length >= kRowLanes &&
         length <= kLongestNormRow;
}

void normalize_rows(const Tensor& out, const RowMoments& moments, const Tensor& values,
                    const Tensor& weight, const Tensor& bias, double eps) {
  const int64_t length = weight.numel();
  const float* weights = weight.elements<float>();
  const float* biases = bias.elements<float>();
  const std::array results = {moments.mean.elements<double>(), moments.variance.elements<double>(),
                              moments.scale.elements<double>()};
  parallel_for(values.numel() / length, values.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows x(values, length);
    const FloatRows y(out, length);
    for (int64_t row = begin; row < end; ++row) {
      const std::array<double, 3> of_row =
          normalize_row(y.target(row), x.read(row), weights, biases, length, eps);
      y.flush(row);
      for (size_t which = 0; which < results.size(); ++which) results[which][row] = of_row[which];
    }
  });
}

Tensor normalize_rows_backward(const Tensor& of_values, const RowMoments& moments,
                               const Tensor& values, const Tensor& weight, const Tensor& gradient) {
  const int64_t length = weight.numel();
  const int64_t rows = values.numel() / length;
  const int64_t parts = std::clamp<int64_t>(rows / kLeastRowsPerPart, 1, kMostRowParts);
  const Tensor shares = Tensor::zeros({parts, 2, length}, DType::kFloat64);
  auto* totals = shares.elements<double>();
  const float* weights = weight.elements<float>();
  const double* means = moments.mean.elements<double>();
  const double* scales = moments.scale.elements<double>();
  parallel_for(parts, values.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows x(values, length);
    const FloatRows of_y(gradient, length);
    const FloatRows of_x(of_values, length);
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        normalize_row_backward(of_values.defined() ? of_x.target(row) : nullptr,
                               totals + part * 2 * length, x.read(row), weights, of_y.read(row),
                               length, means[row], scales[row]);
        if (of_values.defined()) of_x.flush(row);
      }
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = 0; i < 2 * length; ++i) totals[i] += totals[part * 2 * length + i];
  }
  return shares.select(0, 0);
}

void softmax_of_rows(const Tensor& out, const Tensor& values, int64_t length, bool is_log) {
  const DenseLoop exponential = dense_loop(Function::kExp, DType::kFloat32);
  parallel_for(values.numel() / length, values.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows x(values, length);
    const FloatRows y(out, length);
    for (int64_t row = begin; row < end; ++row) {
      softmax_of_row(y.target(row), x.read(row), length, is_log, exponential);
      y.flush(row);
    }
  });
}

void softmax_of_rows_backward(const Tensor& of_values, const Tensor& out, const Tensor& gradient,
                              int64_t length, bool is_log) {
  const DenseLoop exponential = dense_loop(Function::kExp, DType::kFloat32);
  parallel_for(out.numel() / length, out.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows y(out, length);
    const FloatRows of_y(gradient, length);
    const FloatRows of_x(of_values, length);
    for (int64_t row = begin; row < end; ++row) {
      softmax_of_row_backward(of_x.target(row), y.read(row), of_y.read(row), length, is_log,
                              exponential);
      of_x.flush(row);
    }
  });
}

}  // namespace shardtensor::internal::cpu
