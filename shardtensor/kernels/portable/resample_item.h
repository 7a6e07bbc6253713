#pragma once

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/compact_args.h"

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
SHARDTENSOR_FN SHARDTENSOR_INLINE void resample_lines(const CompactArgs<Resampling>& args,
                                                      int64_t outer, int64_t index, int64_t inner) {
  using Mode = Resampling::Mode;
  const Resampling& lines = args.operation;
  const int64_t first = args.array<int64_t>(Resampling::kStarts)[index];
  const int64_t taps = args.array<int64_t>(Resampling::kStarts)[index + 1] - first;
  const int64_t* sources = args.array<int64_t>(Resampling::kSources) + first;
  auto* choices = args.array<int64_t>(Resampling::kChoices);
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
    const T* in = args.array<T>(Resampling::kIn) + offset;
    SHARDTENSOR_SIMD
    for (int lane = 0; lane < kWidth; ++lane) {
      const T value = in[lane * in_step];
      if constexpr (kMode == Mode::kWeigh) {
        results[lane] += args.array<T>(Resampling::kWeights)[first + tap] * value;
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
    args.array<T>(Resampling::kOut)[offset + lane * out_step] = results[lane];
  if constexpr (kMode == Mode::kPick) {
    for (int lane = 0; choices != nullptr && lane < kWidth; ++lane)
      choices[offset + lane * out_step] = chosen[lane];
  }
}

/// Calls `fn(zero, mode)` with a zero of the element type, and the mode as a
/// `std::integral_constant`.
template <typename Fn>
SHARDTENSOR_FN void dispatch_resampling(const CompactArgs<Resampling>& args, const Fn& fn) {
  using Mode = Resampling::Mode;
  const auto with_mode = [&](auto zero) {
    const Mode mode = args.operation.mode;
    if (mode == Mode::kWeigh) fn(zero, std::integral_constant<Mode, Mode::kWeigh>());
    if (mode == Mode::kPick) fn(zero, std::integral_constant<Mode, Mode::kPick>());
    if (mode == Mode::kRoute) fn(zero, std::integral_constant<Mode, Mode::kRoute>());
  };
  if (args.dtype == DType::kFloat32) with_mode(float());
  if (args.dtype == DType::kFloat64) with_mode(double());
  if (args.dtype == DType::kInt64) with_mode(int64_t());
}

SHARDTENSOR_FN inline void resample_item(const CompactArgs<Resampling>& args, int64_t item) {
  const int64_t row = item / args.operation.inner;
  dispatch_resampling(args, [&](auto zero, auto mode) {
    resample_lines<decltype(zero), decltype(mode)::value, 1>(args, row / args.operation.results,
                                                             row % args.operation.results,
                                                             item % args.operation.inner);
  });
}

}  // namespace shardtensor::internal
