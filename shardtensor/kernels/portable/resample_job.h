#pragma once

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/jobs.h"

#if defined(_OPENMP) && !defined(__CUDACC__)
#define SHARDTENSOR_SIMD _Pragma("omp simd")
#else
#define SHARDTENSOR_SIMD
#endif

namespace shardtensor::internal {

/// Returns whether a pick prefers `value` to the `best` of the taps before it.
template <typename T>
SHARDTENSOR_FN SHARDTENSOR_INLINE bool displaces(T value, T best) {
  // NOLINTNEXTLINE(misc-redundant-expression): NaN differs from itself.
  return (value > best) | (value != value);
}

/// Computes result `index` of `kWidth` neighbouring lines, starting at (`outer`, `inner`). The
/// lines are interleaved in memory. With `kIsLast`, each line is dense instead, and follows the one
/// before it.
template <typename T, Resampling::Mode kMode, int kWidth, bool kIsLast = false>
SHARDTENSOR_FN SHARDTENSOR_INLINE void resample_lines(const Jobs& jobs, int64_t outer,
                                                      int64_t index, int64_t inner) {
  using Mode = Resampling::Mode;
  const Resampling& lines = jobs.resampling;
  const int64_t first = jobs.array<int64_t>(Resampling::kStarts)[index];
  const int64_t taps = jobs.array<int64_t>(Resampling::kStarts)[index + 1] - first;
  const int64_t* sources = jobs.array<int64_t>(Resampling::kSources) + first;
  auto* choices = jobs.array<int64_t>(Resampling::kChoices);
  const int64_t in_step = kIsLast ? lines.length : 1;
  const int64_t out_step = kIsLast ? lines.results : 1;
  T results[kWidth];
  int64_t chosen[kWidth];
  for (int lane = 0; lane < kWidth; ++lane) {
    results[lane] = 0;
    chosen[lane] = taps > 0 ? sources[0] : -1;
    if constexpr (kMode == Mode::kPick)
      results[lane] = static_cast<T>(std::is_integral_v<T> ? -0x1p63 : -HUGE_VAL);
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t source = sources[tap];
    const int64_t offset = (outer * lines.length + source) * lines.inner + inner;
    const T* in = jobs.array<T>(Resampling::kIn) + offset;
    SHARDTENSOR_SIMD
    for (int lane = 0; lane < kWidth; ++lane) {
      const T value = in[lane * in_step];
      if constexpr (kMode == Mode::kWeigh) {
        results[lane] += jobs.array<T>(Resampling::kWeights)[first + tap] * value;
      } else if constexpr (kMode == Mode::kRoute) {
        results[lane] += choices[offset + lane * in_step] == index ? value : T();
      } else {
        const bool wins = displaces(value, results[lane]);
        results[lane] = wins ? value : results[lane];
        chosen[lane] = wins ? source : chosen[lane];
      }
    }
  }
  const int64_t offset = (outer * lines.results + index) * lines.inner + inner;
  for (int lane = 0; lane < kWidth; ++lane)
    jobs.array<T>(Resampling::kOut)[offset + lane * out_step] = results[lane];
  if constexpr (kMode == Mode::kPick) {
    for (int lane = 0; choices != nullptr && lane < kWidth; ++lane)
      choices[offset + lane * out_step] = chosen[lane];
  }
}

/// Calls `fn(zero, mode)` with a zero of the element type, and the mode as a
/// `std::integral_constant`.
template <typename Fn>
SHARDTENSOR_FN void dispatch_resampling(const Jobs& jobs, const Fn& fn) {
  using Mode = Resampling::Mode;
  const auto with_mode = [&](auto zero) {
    const Mode mode = jobs.resampling.mode;
    if (mode == Mode::kWeigh) fn(zero, std::integral_constant<Mode, Mode::kWeigh>());
    if (mode == Mode::kPick) fn(zero, std::integral_constant<Mode, Mode::kPick>());
    if (mode == Mode::kRoute) fn(zero, std::integral_constant<Mode, Mode::kRoute>());
  };
  if (jobs.dtype == DType::kFloat32) with_mode(float());
  if (jobs.dtype == DType::kFloat64) with_mode(double());
  if (jobs.dtype == DType::kInt64) with_mode(int64_t());
}

SHARDTENSOR_FN inline void resample_job(const Jobs& jobs, int64_t job) {
  const int64_t row = job / jobs.resampling.inner;
  dispatch_resampling(jobs, [&](auto zero, auto mode) {
    resample_lines<decltype(zero), decltype(mode)::value, 1>(jobs, row / jobs.resampling.results,
                                                             row % jobs.resampling.results,
                                                             job % jobs.resampling.inner);
  });
}

}  // namespace shardtensor::internal
