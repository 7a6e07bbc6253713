#include "shardtensor/base/scalar.h"

#include <absl/strings/str_cat.h>

#include <cmath>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor {
namespace {

using internal::Kind;

// A long double holds every 64-bit integer and every double.
std::complex<long double> exact_value(const Scalar& value) {
  switch (internal::kind_of(value.dtype())) {
    case Kind::kUnsigned:
      return static_cast<long double>(value.to<uint64_t>(""));
    case Kind::kFloat:
    case Kind::kComplex:
      return value.to<std::complex<double>>("");
    default:
      return static_cast<long double>(value.to<int64_t>(""));
  }
}

}  // namespace

Scalar::Scalar(DType dtype, const void* element) : dtype_(dtype) {
  std::memcpy(bytes_.data(), element, item_size(dtype));
}

Scalar Scalar::cast(DType dtype) const {
  Scalar result;
  result.dtype_ = dtype;
  internal::cast(internal::compact_region(result.data(), dtype, {}),
                 internal::compact_region(data(), dtype_, {}));
  return result;
}

Scalar Scalar::to(DType dtype, const char* operation) const {
  if (dtype == dtype_) return *this;
  const Scalar result = cast(dtype);
  const Kind kind = internal::kind_of(dtype);
  if (dtype == DType::kComplex128 || dtype == internal::widest(dtype_)) return result;
  const std::complex<long double> before = exact_value(*this);
  const std::complex<long double> after = exact_value(result);
  const bool overflows = std::isfinite(std::abs(before)) && !std::isfinite(std::abs(after));
  const bool rounds = kind == Kind::kComplex || (kind == Kind::kFloat && before.imag() == 0);
  const bool is_kept = rounds ? !overflows : before == after;
  if (!is_kept) {
    internal::fail_argument("%s: %s cannot hold the value %s; use a type that can", operation,
                            to_string(dtype), to_string(*this));
  }
  return result;
}

std::string to_string(const Scalar& value) {
  switch (internal::kind_of(value.dtype())) {
    case Kind::kUnsigned:
      return absl::StrCat(value.to<uint64_t>(""));
    case Kind::kFloat:
      return absl::StrFormat("%.15g", value.to<double>(""));
    case Kind::kComplex: {
      const auto number = value.to<std::complex<double>>("");
      return absl::StrFormat("%.15g%+.15gi", number.real(), number.imag());
    }
    default:
      return absl::StrCat(value.to<int64_t>(""));
  }
}

}  // namespace shardtensor
