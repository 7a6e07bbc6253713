// This file chooses the kernel for a transform, and holds the plain one. That computes every kind
// of transform as a complex one in float64.

#include "shardtensor/kernels/cpu/line_fft.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>
#include <span>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/lane_fft.h"
#include "shardtensor/kernels/cpu/lines.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

using WideComplex = std::complex<double>;

// This array starts as zeros, and takes its memory from the pool.
class ComplexLine {
 public:
  explicit ComplexLine(int64_t count) : memory_(count * int64_t{sizeof(WideComplex)}) {
    std::uninitialized_fill_n(data(), count, WideComplex());
  }

  WideComplex* data() const { return reinterpret_cast<WideComplex*>(memory_.data()); }
  WideComplex& operator[](int64_t index) const { return data()[index]; }

 private:
  Buffer memory_;
};

// Returns exp(-2 pi i k / n), which is exact at each quarter of a turn.
WideComplex unit_root(int64_t k, int64_t n) {
  const int64_t quarters = (4 * (k % n) + n / 2) / n;
  const auto rest = static_cast<double>(4 * (k % n) - quarters * n);
  WideComplex root = std::polar(1.0, -std::numbers::pi / 2 * rest / static_cast<double>(n));
  for (int64_t turn = 0; turn < quarters; ++turn) root = {root.imag(), -root.real()};
  return root;
}

// This is the forward transform of `n` complex numbers. A length that is no power of two becomes a
// convolution with a chirp, by Bluestein's method.
class PlainFft {
 public:
  explicit PlainFft(int64_t n)
      : n_(n),
        padded_(std::has_single_bit<uint64_t>(n)
                    ? n
                    : static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * n - 1))),
        roots_(padded_ / 2),
        chirp_(padded_ == n ? 0 : n),
        filter_(padded_ == n ? 0 : padded_) {
    for (int64_t k = 0; k < padded_ / 2; ++k) roots_[k] = unit_root(k, padded_);
    if (padded_ == n) return;
    for (int64_t k = 0, square = 0; k < n; square = (square + 2 * k + 1) % (2 * n), ++k) {
      chirp_[k] = unit_root(square, 2 * n);
      filter_[k] = filter_[(padded_ - k) % padded_] =
          std::conj(chirp_[k]) / static_cast<double>(padded_);
    }
    run_padded(filter_);
  }

  // Returns the room that `run` needs. Its numbers beyond the first `n` have to be zeros.
  int64_t padded_length() const { return padded_; }

  void run(const ComplexLine& x) const {
    if (padded_ == n_) return run_padded(x);
    for (int64_t k = 0; k < n_; ++k) x[k] *= chirp_[k];
    run_padded(x);
    // A backward transform is a forward one between two conjugations.
    for (int64_t k = 0; k < padded_; ++k) x[k] = std::conj(x[k] * filter_[k]);
    run_padded(x);
    for (int64_t k = 0; k < n_; ++k) x[k] = std::conj(x[k]) * chirp_[k];
  }

 private:
  void run_padded(const ComplexLine& x) const {
    for (int64_t index = 1, reversed = 0; index < padded_; ++index) {
      int64_t bit = padded_ / 2;
      for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
      reversed ^= bit;
      if (index < reversed) std::swap(x[index], x[reversed]);
    }
    for (int64_t half = 1, step = padded_ / 2; half < padded_; half *= 2, step /= 2) {
      for (int64_t start = 0; start < padded_; start += 2 * half) {
        for (int64_t k = 0; k < half; ++k) {
          const WideComplex turned = x[start + half + k] * roots_[k * step];
          x[start + half + k] = x[start + k] - turned;
          x[start + k] += turned;
        }
      }
    }
  }

  int64_t n_;
  int64_t padded_;
  ComplexLine roots_;
  ComplexLine chirp_;
  ComplexLine filter_;
};

// Turns the first `n` numbers of `x`, or the half spectrum of so many, into their transform.
void run_fourier(TransformKind kind, const PlainFft& fft, const ComplexLine& x, int64_t n) {
  if (kind == TransformKind::kToReal) {
    x[0].imag(0);
    if (n % 2 == 0) x[n / 2].imag(0);
    for (int64_t k = 1; 2 * k < n; ++k) x[n - k] = std::conj(x[k]);
  }
  // A backward transform is a forward one of the numbers at the negated indices.
  if (kind == TransformKind::kBackward || kind == TransformKind::kToReal)
    std::reverse(x.data() + 1, x.data() + n);
  fft.run(x);
  if (kind != TransformKind::kFromReal) return;
  x[0].imag(0);
  if (n % 2 == 0) x[n / 2].imag(0);
}

// A sine or cosine transform is a part of the complex transform over its whole period. The shifts
// of its indices become factors before and after that.
class TrigFactors {
 public:
  TrigFactors(TrigKind kind, int64_t n) : kind_(kind), n_(n), before_(n), after_(n) {
    for (int64_t j = 0; j < n; ++j) {
      before_[j] = unit_root(j * kind.twice_output_shift(), 2 * kind.period(n)) *
                   (kind.is_on_wall(j, n) ? 1.0 : 2.0);
      after_[j] = unit_root(kind.twice_input_shift() * (2 * j + kind.twice_output_shift()),
                            4 * kind.period(n));
    }
  }

  void run(const PlainFft& fft, const ComplexLine& x) const {
    for (int64_t j = 0; j < n_; ++j) x[j] = before_[j] * x[j].real();
    fft.run(x);
    for (int64_t k = 0; k < n_; ++k) {
      const WideComplex sum = x[k] * after_[k];
      x[k] = kind_.is_sine ? -sum.imag() : sum.real();
    }
  }

 private:
  TrigKind kind_;
  int64_t n_;
  ComplexLine before_;
  ComplexLine after_;
};

void transform_lines(TransformKind kind, std::optional<TrigKind> trig, const Tensor& out,
                     const Tensor& in, int dim, double scale) {
  if (!transform_by_fftw(kind, trig, out, in, dim, scale))
    transform_plainly(kind, trig, out, in, dim, scale);
}

}  // namespace

void transform_plainly(TransformKind kind, std::optional<TrigKind> trig, const Tensor& out,
                       const Tensor& in, int dim, double scale) {
  const Lines lines(out, in, dim);
  const int64_t n = (kind == TransformKind::kToReal ? out : in).shape()[dim];
  const PlainFft fft(trig ? trig->period(n) : n);
  std::optional<TrigFactors> factors;
  if (trig) factors.emplace(*trig, n);
  const int64_t read_length = kind == TransformKind::kToReal ? n / 2 + 1 : n;
  const int64_t written_length = out.shape()[dim];
  const Converter read(DType::kComplex128, in.dtype());
  const Converter write(out.dtype(), DType::kComplex128);
  parallel_for(lines.count(), out.numel(), [&](int64_t begin, int64_t end) {
    const ComplexLine x(fft.padded_length());
    const Tile::Operand numbers = {reinterpret_cast<std::byte*>(x.data()), 0, sizeof(WideComplex)};
    for (int64_t line = begin; line < end; ++line) {
      read({1, read_length, numbers, lines.at(1, line)});
      std::fill(x.data() + read_length, x.data() + fft.padded_length(), WideComplex());
      factors ? factors->run(fft, x) : run_fourier(kind, fft, x, n);
      for (WideComplex& number : std::span(x.data(), written_length)) number *= scale;
      write({1, written_length, lines.at(0, line), numbers});
    }
  });
}

void transform(TransformKind kind, const Tensor& out, const Tensor& in, int dim, double scale) {
  if (!transform_in_lanes(kind, out, in, dim, scale))
    transform_lines(kind, std::nullopt, out, in, dim, scale);
}

void trig_transform(TrigKind kind, const Tensor& out, const Tensor& in, int dim, double scale) {
  if (!transform_in_lanes(kind, out, in, dim, scale))
    transform_lines(TransformKind::kForward, kind, out, in, dim, scale);
}

}  // namespace shardtensor::internal::cpu
