#pragma once

#include <complex>
#include <type_traits>

#include "shardtensor/base/dtype.h"

namespace shardtensor::internal {

template <typename T>
inline constexpr bool kIsComplex =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

/// Returns `fn(T())` for the element type `T` of `dtype`.
template <template <typename> typename ComplexOf = std::complex, typename Fn>
SHARDTENSOR_FN decltype(auto) dispatch(DType dtype, Fn&& fn) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  switch (dtype) {
    case DType::kBool:
      return fn(bool());
    case DType::kInt8:
      return fn(int8_t());
    case DType::kInt16:
      return fn(int16_t());
    case DType::kInt32:
      return fn(int32_t());
    case DType::kInt64:
      return fn(int64_t());
    case DType::kUInt8:
      return fn(uint8_t());
    case DType::kUInt16:
      return fn(uint16_t());
    case DType::kUInt32:
      return fn(uint32_t());
    case DType::kUInt64:
      return fn(uint64_t());
    case DType::kFloat16:
      return fn(Float16());
    case DType::kBFloat16:
      return fn(BFloat16());
    case DType::kFloat32:
      return fn(float());
    case DType::kFloat64:
      return fn(double());
    case DType::kComplex64:
      return fn(ComplexOf<float>());
    case DType::kComplex128:
      break;
  }
  // NOLINTEND(bugprone-branch-clone)
  return fn(ComplexOf<double>());
}

}  // namespace shardtensor::internal
