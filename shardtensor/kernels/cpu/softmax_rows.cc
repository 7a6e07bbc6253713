// This file holds attention's step of an online softmax. Highway compiles it once for each
// instruction set.

#include <cmath>

#include "shardtensor/build_options.h"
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

}  // namespace shardtensor::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtensor::internal::cpu {

HWY_EXPORT(update_softmax_range);

void update_softmax(const Tensor& scores, const Tensor& row_max, const Tensor& totals,
                    const Tensor& sums) {
  parallel_for(row_max.numel(), scores.numel(), [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(update_softmax_range)(scores, row_max, totals, sums, begin, end);
  });
}

}  // namespace shardtensor::internal::cpu
#endif

#endif
