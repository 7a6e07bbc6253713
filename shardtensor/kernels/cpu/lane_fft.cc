#include "shardtensor/kernels/cpu/lane_fft.h"

#include <absl/functional/function_ref.h>

#include <cmath>
#include <span>
#include <vector>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/kernels/cpu/lane_copy.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal::cpu {
namespace {

// Longer lines would not stay in the cache.
constexpr int64_t kLongestInLanes = 1024;
constexpr size_t kMostLanePlans = 16;
// Memory is slow if it is visited one cache line at a time. So where a line's elements are far
// apart, the lines of several groups are copied together, a few elements at a time.
constexpr int64_t kFarStep = 32 << 10;
constexpr int64_t kGroupsTogether = 8;
constexpr int64_t kElementsTogether = 8;

// Returns the radix of the first pass over a length above 1, or 0 if there is none. Radix 2 does
// too little for a pass of its own, so 16 is 4 times 4.
int first_radix(int64_t n) {
  if (n % 32 == 16) return 4;
  for (const int radix : {8, 4, 3, 5, 7, 2}) {
    if (n % radix == 0) return radix;
  }
  return 0;
}

// `n` is the length of a complex transform.
bool suits_lanes(int64_t n) {
  if (n > kLongestInLanes) return false;
  while (n > 1 && first_radix(n) != 0) n /= first_radix(n);
  return n == 1;
}

// Returns exp(-2 pi i k / n) for every k, where 4 divides n. The table has the exact symmetries of
// the circle.
template <typename Real>
std::vector<std::complex<Real>> roots_of_unity(int64_t n) {
  const auto sine = [n](int64_t k) {
    return static_cast<Real>(std::sin(2 * std::numbers::pi_v<long double> * k / n));
  };
  std::vector<std::complex<Real>> roots(n);
  for (int64_t k = 0; k < n; ++k) {
    const std::complex<Real> earlier = roots[std::max<int64_t>(k - n / 4, 0)];
    roots[k] = k < n / 4 ? std::complex(sine(n / 4 - k), -sine(k))
                         : std::complex(earlier.imag(), -earlier.real());
  }
  return roots;
}

// This class transforms a group of lines of the length `n`, which has one line for each lane. The
// numbers go back and forth between two arrays, each of which has room for one more.
template <typename Real>
class LaneGroup {
 public:
  using Number = LaneComplex<Real>;

  // `roots` are for the length 4 * n.
  // The first pass prefetches `upcoming[0]`, and the second `upcoming[1]`.
  LaneGroup(int64_t n, Roots<Real> roots, Number*& numbers, Number*& spare,
            const std::array<Upcoming, 2>& upcoming)
      : n_(n), roots_(roots), numbers_(numbers), spare_(spare), upcoming_(upcoming) {}

  // A transform from real numbers gives twice its result.
  void transform(TransformKind kind) {
    using enum TransformKind;
    if (kind == kToReal) untangle_halves(numbers_, n_ / 2, roots_.every(4), /*is_forward=*/false);
    run_passes(kind == kFromReal || kind == kToReal ? n_ / 2 : n_,
               kind == kForward || kind == kFromReal);
    if (kind == kFromReal) untangle_halves(numbers_, n_ / 2, roots_.every(4), /*is_forward=*/true);
  }

  // By Makhoul's method, the cosine transform of type 2 is the real transform of the even samples
  // followed by the odd ones backwards, turned by a quarter of a sample. The sine transform is that
  // with the odd samples negated and the results reversed. Type 3 takes these steps backwards.
  SHARDTENSOR_ALSO_IN_AVX2 void reorder_samples(TrigKind kind) {
    const Real sign = kind.is_sine ? -1 : 1;
    const Lanes<Real>* from = &numbers_->real;
    std::swap(numbers_, spare_);
    Lanes<Real>* to = &numbers_->real;
    for (int64_t j = 0, n = n_; 2 * j < n; ++j) {
      if (kind.type == 2) {
        to[j] = from[2 * j];
        to[n - 1 - j] = from[2 * j + 1] * sign;
      } else {
        to[2 * j] = from[j];
        to[2 * j + 1] = from[n - 1 - j] * sign;
      }
    }
  }
  SHARDTENSOR_ALSO_IN_AVX2 void turn_spectrum(TrigKind kind) {
    Number* spectrum = kind.type == 2 ? numbers_ : spare_;
    const int64_t step = kind.is_sine ? -1 : 1;
    Lanes<Real>* terms = &(kind.type == 2 ? spare_ : numbers_)->real + (kind.is_sine ? n_ - 1 : 0);
    std::swap(numbers_, spare_);
    kind.type == 2 ? terms[0] = spectrum[0].real : spectrum[0].real = terms[0];
    for (int64_t k = 1, n = n_; 2 * k <= n; ++k) {
      if (kind.type == 2) {
        const Number turned = spectrum[k] * roots_[k];
        terms[(n - k) * step] = -turned.imag;
        terms[k * step] = turned.real;
      } else {
        spectrum[k] = (Number{terms[k * step], terms[(n - k) * step]} * roots_[k]).conjugate();
      }
    }
  }

 private:
  // A backward transform is a forward one whose result k is at the index -k.
  void run_passes(int64_t length, bool is_forward) {
    for (int64_t done = 1, rest = length; rest > 1;) {
      const int radix = first_radix(rest);
      const Roots<Real> roots = roots_.every(length == n_ ? 4 * done : 8 * done);
      rest /= radix;
      const bool reverses = rest == 1 && !is_forward;
      const Upcoming upcoming = std::exchange(upcoming_[0], upcoming_[1]);
      upcoming_[1].step = 0;
      (radix == 8   ? run_lane_pass<Real, 8>
       : radix == 4 ? run_lane_pass<Real, 4>
       : radix == 2 ? run_lane_pass<Real, 2>
       : radix == 3 ? run_lane_pass<Real, 3>
       : radix == 5 ? run_lane_pass<Real, 5>
                    : run_lane_pass<Real, 7>)({numbers_, reverses ? spare_ + length : spare_,
                                               reverses ? -1 : 1, done, rest, roots, upcoming});
      std::swap(numbers_, spare_);
      if (reverses) numbers_[0] = numbers_[length];
      done *= radix;
    }
  }

  int64_t n_;
  Roots<Real> roots_;
  Number*& numbers_;
  Number*& spare_;
  std::array<Upcoming, 2> upcoming_;
};

// Passes the lines of `in` through `transform` to `out`, in groups.
template <typename Real>
void for_each_lane_group(const Tensor& out, const Tensor& in, int dim, Real scale,
                         absl::FunctionRef<void(LaneGroup<Real>&)> transform) {
  constexpr int64_t kLanes = LaneLines<Real>::kLanes;
  const int64_t in_length = in.shape()[dim];
  const int64_t out_length = out.shape()[dim];
  const int64_t n = std::max(in_length, out_length);
  thread_local LruCache<int64_t, std::vector<std::complex<Real>>> tables(kMostLanePlans);
  const Roots<Real> roots = {tables.get(n, [&] { return roots_of_unity<Real>(4 * n); }).data(), 1};
  const Lines lines(out, in, dim);
  const int64_t count = lines.count();
  const bool is_far = std::max(lines.steps[0], lines.steps[1]) >= kFarStep;
  const int64_t together = is_far ? kGroupsTogether : 1;
  const int64_t ahead = std::max<int64_t>(together, 2);
  const int64_t stretch = is_far ? kElementsTogether : n;
  parallel_for(ceil_div(count, kLanes), out.numel(), [&](int64_t begin, int64_t end) {
    const Buffer memory((together + 1) * (n + 1) * int64_t{sizeof(LaneComplex<Real>)});
    auto* spare = reinterpret_cast<LaneComplex<Real>*>(memory.data());
    struct Member {
      LaneLines<Real> input;
      LaneLines<Real> output;
      LaneComplex<Real>* numbers;
    };
    std::array<Member, kGroupsTogether> all;
    for (int64_t index = 0; index < together; ++index)
      all[index].numbers = spare + (index + 1) * (n + 1);
    for (int64_t next = begin; next < end;) {
      const std::span members = std::span(all).first(std::min(together, end - next));
      for (Member& member : members) {
        const int64_t first = next++ * kLanes;
        member.input = {lines, 1, first, count - first};
        member.output = {lines, 0, first, count - first};
      }
      for (int64_t at = 0; at < in_length; at += stretch) {
        for (const auto& [input, output, numbers] : members)
          input.load(at, std::min(at + stretch, in_length), &numbers->real);
      }
      for (auto& [input, output, numbers] : members) {
        LaneGroup<Real> group(n, roots, numbers, spare,
                              {input.upcoming(ahead, /*is_written=*/false),
                               output.upcoming(ahead, /*is_written=*/true)});
        transform(group);
      }
      for (int64_t at = 0; at < out_length; at += stretch) {
        for (const auto& [input, output, numbers] : members)
          output.store(at, std::min(at + stretch, out_length), &numbers->real, scale);
      }
    }
  });
}

template <typename Fn>
void transform_lane_groups(const Tensor& out, const Tensor& in, int dim, double scale,
                           const Fn& transform) {
  real_dtype(out.dtype()) == DType::kFloat64
      ? for_each_lane_group<double>(out, in, dim, scale, transform)
      : for_each_lane_group<float>(out, in, dim, static_cast<float>(scale), transform);
}

}  // namespace

bool transform_in_lanes(TransformKind kind, const Tensor& out, const Tensor& in, int dim,
                        double scale) {
  using enum TransformKind;
  const int64_t n = (kind == kToReal ? out : in).shape()[dim];
  const bool is_real = kind == kFromReal || kind == kToReal;
  if (is_real ? n % 2 != 0 || !suits_lanes(n / 2) : !suits_lanes(n)) return false;
  // FFTW is faster on complex lines that are contiguous.
  if (!is_real && in.strides()[dim] == 1 && out.strides()[dim] == 1) return false;
  const DType real = real_dtype(out.dtype());
  const DType complex = real == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
  Tensor input = is_real ? as_dtype(in, kind == kFromReal ? real : complex) : in;
  if (!is_real && in.dtype() != complex) {
    cast(out.region(), in.region());
    input = out;
  }
  transform_lane_groups(out, input, dim, kind == kFromReal ? scale / 2 : scale,
                        [kind](auto& group) { group.transform(kind); });
  return true;
}

bool transform_in_lanes(TrigKind kind, const Tensor& out, const Tensor& in, int dim, double scale) {
  const int64_t n = in.shape()[dim];
  if (kind.inverse() == kind || n % 2 != 0 || !suits_lanes(n / 2)) return false;
  transform_lane_groups(out, as_dtype(in, out.dtype()), dim, scale, [kind](auto& group) {
    kind.type == 2 ? group.reorder_samples(kind) : group.turn_spectrum(kind);
    group.transform(kind.type == 2 ? TransformKind::kFromReal : TransformKind::kToReal);
    kind.type == 2 ? group.turn_spectrum(kind) : group.reorder_samples(kind);
  });
  return true;
}

}  // namespace shardtensor::internal::cpu
