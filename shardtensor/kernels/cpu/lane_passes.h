#pragma once

// This file holds the arithmetic of lane_fft.cc. It is a self-sorting (Stockham) FFT, in which a
// number is a vector that has one element of each of several lines.

#include <array>
#include <complex>
#include <cstdint>
#include <numbers>

#include "shardtensor/base/util/avx2.h"

namespace shardtensor::internal::cpu {

template <typename Real>
using Lanes [[gnu::vector_size(32), gnu::may_alias]] = Real;

template <typename Real>
struct LaneComplex {
  friend LaneComplex operator+(const LaneComplex& a, const LaneComplex& b) {
    return {a.real + b.real, a.imag + b.imag};
  }
  friend LaneComplex operator-(const LaneComplex& a, const LaneComplex& b) {
    return {a.real - b.real, a.imag - b.imag};
  }
  friend LaneComplex operator*(const LaneComplex& a, Real b) { return {a.real * b, a.imag * b}; }
  friend LaneComplex operator*(const LaneComplex& a, std::complex<Real> b) {
    return {a.real * b.real() - a.imag * b.imag(), a.real * b.imag() + a.imag * b.real()};
  }
  LaneComplex times_minus_i() const { return {imag, -real}; }
  LaneComplex conjugate() const { return {real, -imag}; }

  Lanes<Real> real;
  Lanes<Real> imag;
};

/// Holds the powers of exp(-2 pi i / n), for some n, as every `step`-th entry of a table.
template <typename Real>
struct Roots {
  std::complex<Real> operator[](int64_t power) const { return table[power * step]; }
  /// Returns the roots for n / `factor`.
  Roots every(int64_t factor) const { return {table, step * factor}; }

  const std::complex<Real>* table;
  int64_t step;
};

/// Replaces `x` with its forward transform.
template <typename Real, size_t kRadix>
void butterfly(std::array<LaneComplex<Real>, kRadix>& x,
               const std::array<std::complex<Real>, kRadix>& roots) {
  constexpr size_t kHalf = kRadix / 2;
  std::array<LaneComplex<Real>, kHalf> sums;
  std::array<LaneComplex<Real>, kHalf> gaps;
#pragma GCC unroll 4
  for (size_t j = 0; j < kHalf; ++j) {
    const size_t first = j + kRadix % 2;
    const size_t second = kRadix % 2 == 0 ? j + kHalf : kRadix - first;
    sums[j] = x[first] + x[second];
    gaps[j] = x[first] - x[second];
  }
  if constexpr (kRadix % 2 == 0) {
    if constexpr (kHalf % 2 == 0) gaps[kHalf / 2] = gaps[kHalf / 2].times_minus_i();
    if constexpr (kRadix == 8) {
      constexpr Real kSine = std::numbers::sqrt2_v<Real> / 2;
      gaps[1] = (gaps[1].times_minus_i() + gaps[1]) * kSine;
      gaps[3] = (gaps[3].times_minus_i() - gaps[3]) * kSine;
    }
    if constexpr (kHalf > 1) {
      butterfly(sums, {});
      butterfly(gaps, {});
    }
#pragma GCC unroll 4
    for (size_t j = 0; j < kHalf; ++j) {
      x[2 * j] = sums[j];
      x[2 * j + 1] = gaps[j];
    }
  } else {
    const LaneComplex<Real> first = x[0];
#pragma GCC unroll 4
    for (size_t k = 1; k <= kHalf; ++k) {
      LaneComplex<Real> even = first + sums[0] * roots[k].real();
      LaneComplex<Real> odd = gaps[0] * roots[k].imag();
#pragma GCC unroll 4
      for (size_t j = 1; j < kHalf; ++j) {
        even = even + sums[j] * roots[(j + 1) * k % kRadix].real();
        odd = odd + gaps[j] * roots[(j + 1) * k % kRadix].imag();
      }
      x[0] = x[0] + sums[k - 1];
      x[k] = even - odd.times_minus_i();
      x[kRadix - k] = even + odd.times_minus_i();
    }
  }
}

/// Names evenly spaced cache lines that will soon be needed. The addresses need not be valid.
struct Upcoming {
  /// Prefetches the next few. A line that another rank has read is slow to write, unless it has
  /// been prefetched for writing.
  template <size_t kCount>
  void prefetch() {
    // NOLINTBEGIN(performance-no-int-to-ptr)
#ifdef __x86_64__
    if (is_written) {
#pragma GCC unroll 8
      for (size_t k = 0; k < kCount; ++k, address += step) asm("prefetchw (%0)" : : "r"(address));
      return;
    }
#endif
#pragma GCC unroll 8
    for (size_t k = 0; k < kCount; ++k, address += step)
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    // NOLINTEND(performance-no-int-to-ptr)
  }

  uintptr_t address = 0;
  int64_t step = 0;
  bool is_written = false;
};

/// One pass of a transform of the length `done * radix * rest`.
template <typename Real>
struct LanePass {
  const LaneComplex<Real>* from;
  LaneComplex<Real>* to;
  /// This is 1, or -1 to write the results backwards from `to`.
  int64_t direction;
  /// This is the product of the radices of the earlier passes, and `rest` that of the later ones.
  int64_t done;
  int64_t rest;
  /// These are for the length `radix * rest`.
  Roots<Real> roots;
  /// The pass prefetches one of these for each number, so that memory is busy while it computes.
  Upcoming upcoming;
};

template <typename Real, size_t kRadix>
SHARDTENSOR_ALSO_IN_AVX2 void run_lane_pass(const LanePass<Real>& pass) {
  auto [in, out, direction, done, rest, roots, upcoming] = pass;
  std::array<std::complex<Real>, kRadix> own_roots;
  for (size_t k = 0; k < kRadix && kRadix % 2 == 1; ++k) own_roots[k] = roots.every(rest)[k];
  const int64_t in_step = done * rest;
  const int64_t out_step = done * direction;
  // This is one loop over rows and columns, since the first pass has rows of one column.
  Roots<Real> twiddles = roots.every(0);
  for (int64_t left = in_step, column = 0; left > 0; --left, ++in, out += direction) {
    if (upcoming.step != 0) upcoming.template prefetch<kRadix>();
    std::array<LaneComplex<Real>, kRadix> x;
#pragma GCC unroll 8
    for (int k = 0; k < static_cast<int>(kRadix); ++k)
      x[k] = {in[k * in_step].real, in[k * in_step].imag};
    butterfly(x, own_roots);
    const auto put = [&, to = out](int k, const LaneComplex<Real>& result) {
      to[k * out_step].real = result.real;
      to[k * out_step].imag = result.imag;
    };
    put(0, x[0]);
    if (twiddles.step == 0) {
#pragma GCC unroll 8
      for (int k = 1; k < static_cast<int>(kRadix); ++k) put(k, x[k]);
    } else {
#pragma GCC unroll 8
      for (int k = 1; k < static_cast<int>(kRadix); ++k) put(k, x[k] * twiddles[k]);
    }
    if (++column < done) continue;
    column = 0;
    out += (int{kRadix} - 1) * out_step;
    twiddles.step += roots.step;
  }
}

/// A real line of the length 2 * `half` is transformed as `half` complex numbers. Going forward,
/// this turns their transform into twice the line's half spectrum. Going backward, it does the
/// reverse. `roots` are for the length of the real line.
template <typename Real>
SHARDTENSOR_ALSO_IN_AVX2 void untangle_halves(LaneComplex<Real>* x, int64_t half, Roots<Real> roots,
                                              bool is_forward) {
  const Lanes<Real> first = x[0].real;
  const Lanes<Real> second = is_forward ? x[0].imag : x[half].real;
  if (is_forward) {
    x[0] = {2 * (first + second), Lanes<Real>()};
    x[half] = {2 * (first - second), Lanes<Real>()};
  } else {
    x[0] = {first + second, first - second};
  }
  const Real sign = is_forward ? -1 : 1;
  for (int64_t k = 1; 2 * k <= half; ++k) {
    const LaneComplex<Real> mirror = x[half - k].conjugate();
    const LaneComplex<Real> even = x[k] + mirror;
    const LaneComplex<Real> odd =
        (x[k] - mirror) * std::complex(roots[k].imag(), sign * roots[k].real());
    x[half - k] = {even.real - odd.real, odd.imag - even.imag};
    x[k] = even + odd;
  }
}

}  // namespace shardtensor::internal::cpu
