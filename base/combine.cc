#include "shardtensor/base/combine.h"

#include <cmath>
#include <limits>

#include "shardtensor/base/dispatch.h"
#include "shardtensor/base/walk.h"

namespace shardtensor::internal {
namespace {

template <typename T>
bool is_nan(T value) {
  if constexpr (kIsComplex<T>) {
    return std::isnan(value.real()) || std::isnan(value.imag());
  } else if constexpr (std::is_integral_v<T>) {
    return false;
  } else {
    return std::isnan(+value);
  }
}

template <typename T>
bool is_less(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return !is_nan(a) && !is_nan(b) &&
           (a.real() < b.real() || (a.real() == b.real() && a.imag() < b.imag()));
  } else if constexpr (std::is_integral_v<T>) {
    return a < b;
  } else {
    // -0 counts as less than 0, so that the order of a reduction cannot show.
    return a < b || (a == b && std::signbit(+a) && !std::signbit(+b));
  }
}

template <ReduceOp kOp, typename T>
T apply(T a, T b) {
  if constexpr (kOp == ReduceOp::kMin) {
    return is_less(b, a) || is_nan(b) ? b : a;
  } else if constexpr (kOp == ReduceOp::kMax) {
    return is_less(a, b) || is_nan(b) ? b : a;
  } else if constexpr (std::is_integral_v<T>) {
    // Unsigned arithmetic wraps where signed would overflow.
    const auto x = static_cast<uint64_t>(a);
    const auto y = static_cast<uint64_t>(b);
    return static_cast<T>(kOp == ReduceOp::kSum ? x + y : x * y);
  } else {
    return T(kOp == ReduceOp::kSum ? a + b : a * b);
  }
}

template <ReduceOp kOp, typename T>
void combine_tile(const Tile& tile) {
  for_each_pair<T, T>(tile, [](T& to, const T& from) { to = apply<kOp>(to, from); });
}

template <typename T>
auto tile_function(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return &combine_tile<ReduceOp::kSum, T>;
    case ReduceOp::kProduct:
      return &combine_tile<ReduceOp::kProduct, T>;
    case ReduceOp::kMin:
      return &combine_tile<ReduceOp::kMin, T>;
    case ReduceOp::kMax:
      break;
  }
  return &combine_tile<ReduceOp::kMax, T>;
}

template <typename T>
T extreme(bool is_highest) {
  if constexpr (std::is_integral_v<T>) {
    return is_highest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
  } else {
    const float infinity = std::numeric_limits<float>::infinity() * (is_highest ? 1.0F : -1.0F);
    if constexpr (kIsComplex<T>) {
      return T(infinity, infinity);
    } else {
      return T(infinity);
    }
  }
}

}  // namespace

void combine(ReduceOp op, const Region& to, const Region& from) {
  walk(to, from, dispatch(to.dtype, [op]<typename T>(T) { return tile_function<T>(op); }));
}

Scalar identity(ReduceOp op, DType dtype) {
  return dispatch(dtype, [op]<typename T>(T zero) -> Scalar {
    if (op == ReduceOp::kSum) return zero;
    return op == ReduceOp::kProduct ? T(1) : extreme<T>(op == ReduceOp::kMin);
  });
}

}  // namespace shardtensor::internal
