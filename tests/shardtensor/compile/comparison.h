#pragma once

// Compares what a function gives with and without `compile`.

#include <algorithm>
#include <cmath>
#include <complex>
#include <sstream>
#include <string>

#include "tests/support/values.h"

namespace shardtensor::test {

/// This is a copy of all that a program can see of a tensor.
struct TensorRecord {
  /// Collective. A rank outside the mesh records only the description.
  explicit TensorRecord(const ShardTensor& x)
      : description(to_string(x) + (x.defined() && x.requires_grad() ? ", differentiated" : "")) {
    if (x.defined() && x.mesh().is_member()) values = x.full_tensor().to(Device::cpu());
  }

  std::string description;
  Tensor values;
};

/// Describes the first difference between two tensors, or returns "" if they agree. With a
/// `tolerance` of 0 they need the same bits, though any NaN equals any NaN. Otherwise it is
/// relative to the largest expected element, or to 1.
inline std::string first_difference(const Tensor& got, const Tensor& expected, double tolerance) {
  if (to_string(got) != to_string(expected))
    return "is " + to_string(got) + ", not " + to_string(expected);
  if (!got.defined()) return "";
  std::ostringstream out;
  out.precision(17);
  const auto compare = [&](const auto& ours, const auto& theirs, const auto& agree) {
    int64_t count = 0;
    for (size_t i = 0; i < ours.size(); ++i) {
      if (agree(ours[i], theirs[i]) || ++count > 1) continue;
      out << "has " << ours[i] << ", not " << theirs[i] << ", at row-major position " << i;
    }
    if (count > 0)
      out << " (" << count << " differ in " << got << ", tolerance " << tolerance << ")";
    return out.str();
  };
  if (!internal::is_inexact(got.dtype())) {
    return compare(got.astype(DType::kInt64).to_vector<int64_t>(),
                   expected.astype(DType::kInt64).to_vector<int64_t>(), std::equal_to<>());
  }

  using Complex = std::complex<double>;
  const std::vector<Complex> wanted = expected.astype(DType::kComplex128).to_vector<Complex>();
  double scale = 1;
  for (const Complex value : wanted) {
    const double size = std::max(std::abs(value.real()), std::abs(value.imag()));
    if (std::isfinite(size)) scale = std::max(scale, size);
  }
  const auto parts_agree = [&](double a, double b) {
    if (std::isnan(a) || std::isnan(b)) return std::isnan(a) && std::isnan(b);
    if (tolerance == 0) return a == b && std::signbit(a) == std::signbit(b);
    return a == b || std::abs(a - b) <= tolerance * scale;
  };
  return compare(got.astype(DType::kComplex128).to_vector<Complex>(), wanted,
                 [&](Complex a, Complex b) {
                   return parts_agree(a.real(), b.real()) && parts_agree(a.imag(), b.imag());
                 });
}

inline std::string first_difference(const TensorRecord& got, const TensorRecord& expected,
                                    double tolerance) {
  if (got.description != expected.description)
    return "is " + got.description + ", not " + expected.description;
  return first_difference(got.values, expected.values, tolerance);
}

}  // namespace shardtensor::test
