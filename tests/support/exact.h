#pragma once

// Comparisons to the last bits of a floating-point dtype.

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "tests/support/values.h"

namespace shardtensor::test {

inline constexpr std::array kHalfDTypes = {DType::kFloat16, DType::kBFloat16};
inline constexpr std::array kFloatDTypes = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                            DType::kFloat64};

inline Values rounded_to(DType dtype, const Values& values) {
  return from_vector(values, {values.size()})
      .astype(dtype)
      .astype(DType::kFloat64)
      .to_vector<double>();
}

/// The distance between neighbouring values of `dtype`, at a finite `value`.
inline double ulp_at(long double value, DType dtype) {
  const auto [fraction_bits, least_exponent] = dtype == DType::kFloat16    ? std::pair(10, -14)
                                               : dtype == DType::kBFloat16 ? std::pair(7, -126)
                                               : dtype == DType::kFloat32  ? std::pair(23, -126)
                                                                           : std::pair(52, -1022);
  return std::ldexp(1.0, std::max(std::ilogb(value), least_exponent) - fraction_bits);
}

/// It is infinite if just one of them is NaN, or overflows `dtype`.
inline double ulps_between(double got, long double exact, DType dtype) {
  if (std::isnan(got) || std::isnan(exact))
    return std::isnan(got) == std::isnan(exact) ? 0 : HUGE_VAL;
  const auto narrowed = static_cast<double>(exact);
  if (std::isinf(got) || std::isinf(narrowed))
    return got == rounded_to(dtype, {narrowed})[0] ? 0 : HUGE_VAL;
  return static_cast<double>(std::abs(got - exact) / ulp_at(exact, dtype));
}

/// Records the first pair of elements that do not `agree`, if any.
inline void record_pairs(const Values& got, const Values& expected,
                         const std::function<bool(double, double)>& agree, const char* file,
                         int line) {
  if (got.size() != expected.size()) return record(false, file, line, "the sizes differ");
  const auto [ours, theirs] = std::ranges::mismatch(got, expected, agree);
  if (ours == got.end()) return record(true, file, line, "");
  std::ostringstream out;
  out.precision(17);
  out << "element " << ours - got.begin() << " is " << *ours << ", not " << *theirs;
  record(false, file, line, out.str());
}

inline void record_same(const Values& got, const Values& expected, const char* file, int line) {
  const auto is_same = [](double a, double b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  };
  record_pairs(got, expected, is_same, file, line);
}

inline void record_ulps(const ShardTensor& got, const Values& expected, double ulps,
                        const char* file, int line) {
  const auto is_near = [&](double a, double b) { return ulps_between(a, b, got.dtype()) <= ulps; };
  record_pairs(values_in(got), expected, is_near, file, line);
}

}  // namespace shardtensor::test

/// The values are equal, zeros in their signs too, and NaN counts as equal to NaN.
#define EXPECT_SAME(got, ...) ::shardtensor::test::record_same(got, __VA_ARGS__, __FILE__, __LINE__)
/// A tensor is within so many ulps, the last argument, of some values.
#define EXPECT_ULPS(got, ...) ::shardtensor::test::record_ulps(got, __VA_ARGS__, __FILE__, __LINE__)
