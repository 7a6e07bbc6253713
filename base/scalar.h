#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>

#include "shardtensor/base/dtype.h"

namespace shardtensor {

/// A scalar holds one value of any dtype exactly.
class Scalar {
 public:
  Scalar() = default;

  template <typename T>
    requires std::is_convertible_v<T, std::complex<double>> || std::is_convertible_v<T, float>
  Scalar(T value) : dtype_(dtype_of<T>()) {  // NOLINT(google-explicit-constructor)
    std::memcpy(bytes_.data(), &value, sizeof value);
  }

  /// Copies one element of `dtype` from `element`.
  Scalar(DType dtype, const void* element);

  DType dtype() const { return dtype_; }
  const std::byte* data() const { return bytes_.data(); }

  /// Converts to `dtype`, rounding if that is a floating-point type. Throws, naming `operation`, if
  /// the value is out of range or would lose a fraction or an imaginary part.
  Scalar to(DType dtype, const char* operation) const;

  template <typename T>
  T to(const char* operation) const {
    T value = {};
    std::memcpy(static_cast<void*>(&value), to(dtype_of<T>(), operation).data(), sizeof value);
    return value;
  }

 private:
  Scalar cast(DType dtype) const;

  alignas(8) std::array<std::byte, 16> bytes_ = {};
  DType dtype_ = DType::kInt64;
};

std::string to_string(const Scalar& value);

}  // namespace shardtensor
