// This file holds the softmax of whole rows with its gradient, and attention's step of an online
// softmax. Highway compiles it once for each instruction set.

#include <cmath>
#include <limits>

#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/dense_loops.h"
#include "shardtensor/kernels/cpu/float_rows.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

#if SHARDTENSOR_WITH_HIGHWAY

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardtensor/kernels/cpu/softmax_rows.cc"
#include <hwy/foreach_target.h>
// These headers have to follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardtensor::internal::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Returns exp(x) for x <= 0. Results that would be subnormal are 0, since they slow a product down.
template <typename D, typename V>
HWY_INLINE V exponential(D d, V x) {
  const V least = hn::Set(d, sizeof(hn::TFromD<D>) == 4 ? -80 : -690);
  return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenElseZero(hn::Ge(x, least), hn::Exp(d, x)));
}

template <typename T>
HWY_INLINE void update_row(T* HWY_RESTRICT scores, int64_t count, T& running_max, T& total,
                           T* HWY_RESTRICT sums, int64_t width) {
  const hn::ScalableTag<T> d;
  const hn::CappedTag<T, 1> single;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const int64_t bulk = count - count % lanes;
  auto row_max = hn::Set(d, running_max);
  for (int64_t i = 0; i < bulk; i += lanes) row_max = hn::Max(hn::LoadU(d, scores + i), row_max);
  T highest = hn::GetLane(hn::MaxOfLanes(d, row_max));
  for (int64_t i = bulk; i < count; ++i) highest = std::max(highest, scores[i]);

  row_max = hn::Set(d, highest);
  auto totals = hn::Zero(d);
  for (int64_t i = 0; i < bulk; i += lanes) {
    const auto powers = exponential(d, hn::Sub(hn::LoadU(d, scores + i), row_max));
    hn::StoreU(powers, d, scores + i);
    totals = hn::Add(totals, powers);
  }
  T added = hn::GetLane(hn::SumOfLanes(d, totals));
  for (int64_t i = bulk; i < count; ++i)
    added += scores[i] = hn::GetLane(exponential(single, hn::Set(single, scores[i] - highest)));
  if (highest != running_max) {
    const T factor = std::exp(running_max - highest);
    for (int64_t i = 0; i < width; ++i) sums[i] *= factor;
    total *= factor;
    running_max = highest;
  }
  total += added;
}

template <typename T>
void update_rows(const Tensor& scores, const Tensor& row_max, const Tensor& totals,
                 const Tensor& sums, int64_t begin, int64_t end) {
  const int last = scores.ndim() - 1;
  const Shape& rows = row_max.shape();
  const std::array data = {scores.elements<T>(), row_max.elements<T>(), totals.elements<T>(),
                           sums.elements<T>()};
  Shape index = rows;
  int64_t rest = begin;
  for (int dim = last; dim >= 0; rest /= rows[dim--]) index[dim] = rest % rows[dim];
  for (int64_t row = begin; row < end; ++row, advance(index, rows)) {
    update_row(data[0] + dot(index, scores.strides()), scores.shape()[last],
               data[1][dot(index, row_max.strides())], data[2][dot(index, totals.strides())],
               data[3] + dot(index, sums.strides()), sums.shape()[last]);
  }
}

void update_softmax_range(const Tensor& scores, const Tensor& row_max, const Tensor& totals,
                          const Tensor& sums, int64_t begin, int64_t end) {
  (scores.dtype() == DType::kFloat32 ? update_rows<float> : update_rows<double>)(scores, row_max,
                                                                                 totals, sums,
                                                                                 begin, end);
}

// Returns the total of `term(d, i)`, which gives the vector of floats that starts at `i`. Floats
// total only a few terms each, so the error does not grow with the count.
template <typename Term>
HWY_INLINE double total_of_row(int64_t count, const Term& term) {
  const hn::ScalableTag<float> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const int64_t bulk = count - count % lanes;
  double total = 0;
  for (int64_t start = 0; start < bulk; start += 16 * lanes) {
    auto part = hn::Zero(d);
    const int64_t stop = std::min(start + 16 * lanes, bulk);
    for (int64_t i = start; i < stop; i += lanes) part = hn::Add(part, term(d, i));
    total += hn::GetLane(hn::SumOfLanes(d, part));
  }
  for (int64_t i = bulk; i < count; ++i) total += hn::GetLane(term(hn::CappedTag<float, 1>(), i));
  return total;
}

// Returns the largest value, or 0 if that is not finite. A NaN spreads through the total instead.
HWY_INLINE float shift_of_row(const float* x, int64_t count) {
  const hn::ScalableTag<float> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  auto highest = hn::Set(d, -std::numeric_limits<float>::infinity());
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) highest = hn::Max(hn::LoadU(d, x + i), highest);
  float most = hn::GetLane(hn::MaxOfLanes(d, highest));
  for (; i < count; ++i) most = std::max(most, x[i]);
  return std::isfinite(most) ? most : 0;
}

void softmax_of_run(float* out, const float* x, int64_t rows, int64_t width, bool is_log) {
  const DenseLoop exp_loop = dense_loop(Function::kExp, DType::kFloat32);
  for (int64_t row = 0; row < rows; ++row, x += width, out += width) {
    const float shift = shift_of_row(x, width);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i] = x[i] - shift;
    const void* shifted = out;
    exp_loop(width, out, &shifted);
    const double total =
        total_of_row(width, [&](auto d, int64_t i) HWY_ATTR { return hn::LoadU(d, out + i); });
    const auto of_row = static_cast<float>(is_log ? std::log(total) : total);
    if (is_log) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] = x[i] - shift - of_row;
    } else {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] /= of_row;
    }
  }
}

void differentiate_softmax_run(float* of_x, const float* y, const float* gradient, int64_t rows,
                               int64_t width, bool is_log) {
  const DenseLoop exp_loop = dense_loop(Function::kExp, DType::kFloat32);
  for (int64_t row = 0; row < rows; ++row, of_x += width, y += width, gradient += width) {
    const auto total = static_cast<float>(total_of_row(width, [&](auto d, int64_t i) HWY_ATTR {
      const auto term = hn::LoadU(d, gradient + i);
      return is_log ? term : hn::Mul(term, hn::LoadU(d, y + i));
    }));
    if (is_log) {
      const void* logs = y;
      exp_loop(width, of_x, &logs);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) of_x[i] = gradient[i] - of_x[i] * total;
    } else {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) of_x[i] = (gradient[i] - total) * y[i];
    }
  }
}

}  // namespace shardtensor::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtensor::internal::cpu {

HWY_EXPORT(update_softmax_range);
HWY_EXPORT(softmax_of_run);
HWY_EXPORT(differentiate_softmax_run);

void softmax_of_rows(const Tensor& out, const Tensor& values, bool is_log) {
  const int64_t width = out.shape()[1];
  const int64_t run = FloatRows::per_run(width);
  parallel_for(out.shape()[0], out.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows x(values);
    const FloatRows y(out);
    for (int64_t first = begin; first < end; first += run) {
      const int64_t count = std::min(run, end - first);
      HWY_DYNAMIC_DISPATCH(softmax_of_run)(y.place(first), x.read(first, count), count, width,
                                           is_log);
      y.write(first, count);
    }
  });
}

void differentiate_row_softmax(const Tensor& of_values, const Tensor& out, const Tensor& gradient,
                               bool is_log) {
  const int64_t width = out.shape()[1];
  const int64_t run = FloatRows::per_run(width);
  parallel_for(out.shape()[0], out.numel(), [&](int64_t begin, int64_t end) {
    const FloatRows y(out);
    const FloatRows of_y(gradient);
    const FloatRows of_x(of_values);
    for (int64_t first = begin; first < end; first += run) {
      const int64_t count = std::min(run, end - first);
      HWY_DYNAMIC_DISPATCH(differentiate_softmax_run)(
          of_x.place(first), y.read(first, count), of_y.read(first, count), count, width, is_log);
      of_x.write(first, count);
    }
  });
}

void update_softmax(const Tensor& scores, const Tensor& row_max, const Tensor& totals,
                    const Tensor& sums) {
  parallel_for(row_max.numel(), scores.numel(), [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(update_softmax_range)(scores, row_max, totals, sums, begin, end);
  });
}

}  // namespace shardtensor::internal::cpu
#endif

#endif
