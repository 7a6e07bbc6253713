#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace shardtensor::internal::cpu {

/// FFTW has only slow scalar code for a prime factor above 13. This class takes such a factor out
/// of a real line's transform, which leaves the complex transforms of a compact matrix's rows.
template <typename Real>
class PrimeSplit {
 public:
  using Number = std::complex<Real>;

  /// Returns the prime that is worth taking out of the length `n`, or 0.
  static int64_t prime_of(int64_t n);

  explicit PrimeSplit(int64_t n);

  int64_t rows() const { return prime_ / 2 + 1; }
  int64_t columns() const { return columns_; }
  /// Returns the length of `scratch`, which has to start as zeros.
  int64_t scratch_length() const { return 4 * rows() * padded_; }

  // These two run before and after the rows' forward transforms.
  void split(const Real* line, Number* matrix, Real* scratch) const;
  void collect(const Number* matrix, Number* spectrum) const;
  // These two run before and after the rows' backward transforms.
  void spread(const Number* spectrum, Number* matrix) const;
  void merge(const Number* matrix, Real* line, Real* scratch) const;

 private:
  int64_t prime_;
  int64_t columns_;
  int64_t padded_;
  /// This holds a [rows, rows] matrix of cosines, and then one of sines.
  std::vector<Real> launches_;
  /// This holds a [rows, columns] matrix of cosines, and then one of sines.
  std::vector<Real> twiddles_;
};

}  // namespace shardtensor::internal::cpu
