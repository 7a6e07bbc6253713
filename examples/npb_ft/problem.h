#pragma once

// This file describes the problem FT of the NAS Parallel Benchmarks 3.4, by NASA Ames (reports
// NAS-95-020 and NAS-02-007). The checksums are the published ones.

#include <array>
#include <complex>
#include <cstdint>

namespace npb {

inline constexpr int kSteps = 6;
inline constexpr double kAlpha = 1e-6;
inline constexpr int64_t kChecksumPoints = 1024;
inline constexpr double kTolerance = 1e-12;

struct Problem {
  const char* name;
  int64_t nx;
  int64_t ny;
  int64_t nz;
  std::array<std::complex<double>, kSteps> checksums;
};

inline constexpr std::array<Problem, 3> kProblems = {{
    {"S",
     64,
     64,
     64,
     {{{554.6087004964, 484.5363331978},
       {554.6385409189, 486.5304269511},
       {554.6148406171, 488.3910722336},
       {554.5423607415, 490.1273169046},
       {554.4255039624, 491.7475857993},
       {554.2683411902, 493.2597244941}}}},
    {"W",
     128,
     128,
     32,
     {{{567.3612178944, 529.3246849175},
       {563.1436885271, 528.2149986629},
       {559.4024089970, 527.0996558037},
       {556.0698047020, 526.0027904925},
       {553.0898991250, 524.9400845633},
       {550.4159734538, 523.9212247086}}}},
    {"A",
     256,
     256,
     128,
     {{{504.6735008193, 511.4047905510},
       {505.9412319734, 509.8809666433},
       {506.9376896287, 509.8144042213},
       {507.7892868474, 510.1336130759},
       {508.5233095391, 510.4914655194},
       {509.1487099959, 510.7917842803}}}},
}};

/// The benchmark's sequence of random numbers. Reading it in order is quickest, but it can jump
/// anywhere.
class Sequence {
 public:
  /// Returns number `n` of the sequence, counted from 1.
  double at(uint64_t n) {
    uint64_t jump = n - n_;
    if (n < n_) {
      x_ = kSeed;
      jump = n;
    }
    for (uint64_t factor = kMultiplier; jump != 0; jump >>= 1, factor *= factor) {
      if ((jump & 1) != 0) x_ *= factor;
    }
    n_ = n;
    return static_cast<double>(x_ % (uint64_t{1} << 46)) * 0x1p-46;
  }

 private:
  static constexpr uint64_t kSeed = 314159265;
  static constexpr uint64_t kMultiplier = 1220703125;

  uint64_t n_ = 0;
  uint64_t x_ = kSeed;
};

}  // namespace npb
