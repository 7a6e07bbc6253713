#pragma once

// Operands broadcast and promote as in NumPy 2, and at least one is a `ShardTensor`. Nothing is
// sent where their layouts agree; otherwise the call is collective.
//
// With `out`, the result is stored there and `out` is returned, so `exp(x, x)` works in place. It
// has a shape that the result broadcasts to, and a dtype of no lower kind. It may overlap anything.

#include <optional>

#include "shardtensor/base/export.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor {

// Integers wrap, and dividing one by 0 gives 0.
ShardTensor add(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor subtract(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor multiply(const Operand& a, const Operand& b, const ShardTensor& out = {});
/// Dividing integers gives float64.
ShardTensor divide(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor floor_divide(const Operand& a, const Operand& b, const ShardTensor& out = {});
/// The remainder has the sign of `b`.
ShardTensor remainder(const Operand& a, const Operand& b, const ShardTensor& out = {});
/// Raising an integer to a negative power throws if the exponent is a number. If it is a tensor,
/// the result is truncated.
ShardTensor pow(const Operand& base, const Operand& exponent, const ShardTensor& out = {});
ShardTensor negative(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor abs(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor sign(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor floor(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor ceil(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor trunc(const ShardTensor& x, const ShardTensor& out = {});
/// Ties go to the even neighbour.
ShardTensor round(const ShardTensor& x, const ShardTensor& out = {});

// These propagate NaN. Equal operands share the gradient evenly.
ShardTensor minimum(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor maximum(const Operand& a, const Operand& b, const ShardTensor& out = {});
/// Either bound may be `std::nullopt`.
ShardTensor clip(const Operand& x, const std::optional<Operand>& low,
                 const std::optional<Operand>& high, const ShardTensor& out = {});
ShardTensor where(const Operand& condition, const Operand& a, const Operand& b,
                  const ShardTensor& out = {});

// These give bools.
ShardTensor equal(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor not_equal(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor less(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor less_equal(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor greater(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor greater_equal(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor logical_and(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor logical_or(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor logical_xor(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor logical_not(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor isfinite(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor isnan(const ShardTensor& x, const ShardTensor& out = {});

// These take bools and integers.
ShardTensor bitwise_and(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor bitwise_or(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor bitwise_xor(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor invert(const ShardTensor& x, const ShardTensor& out = {});

// For these functions, integers give the narrowest floating-point dtype that holds them.
ShardTensor sqrt(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor exp(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor expm1(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor log(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor log1p(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor log2(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor log10(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor sin(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor cos(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor tan(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor asin(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor acos(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor atan(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor sinh(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor cosh(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor tanh(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor asinh(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor acosh(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor atanh(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor sigmoid(const ShardTensor& x, const ShardTensor& out = {});

// These convert integers in the same way, and are not defined for complex numbers.
ShardTensor atan2(const Operand& y, const Operand& x, const ShardTensor& out = {});
ShardTensor hypot(const Operand& a, const Operand& b, const ShardTensor& out = {});
ShardTensor erf(const ShardTensor& x, const ShardTensor& out = {});
/// This is the exact GELU, which uses the error function.
ShardTensor gelu(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor silu(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor softplus(const ShardTensor& x, const ShardTensor& out = {});
/// `relu` keeps an integer dtype.
ShardTensor relu(const ShardTensor& x, const ShardTensor& out = {});

ShardTensor real(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor imag(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor conj(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor angle(const ShardTensor& x, const ShardTensor& out = {});
ShardTensor complex(const Operand& real, const Operand& imag, const ShardTensor& out = {});

/// Returns a copy, converted as by `Tensor::astype`.
ShardTensor astype(const ShardTensor& x, DType dtype);
/// Returns a copy under the same spec, with no halo.
ShardTensor clone(const ShardTensor& x);

/// Stores `value` as an `out` is stored, and returns `target`. Pass a view to set a part of a
/// tensor:
///
///     assign(slice(x, 0, 1, 4), 0);
ShardTensor assign(const ShardTensor& target, const Operand& value);
/// This overload throws for a temporary from `index_select`, `masked_select` or `compress`, since
/// the write would not reach their source.
ShardTensor assign(ShardTensor&& target, const Operand& value);

namespace internal {

/// Throws in the name of `operation` if `target` is a temporary from `index_select`,
/// `masked_select` or `compress`.
SHARDTENSOR_EXPORT void check_temporary(const char* operation, const ShardTensor& target);

template <typename A, typename B>
concept SomeSharded = (std::same_as<A, ShardTensor> || std::same_as<B, ShardTensor>) &&
                      std::convertible_to<A, Operand> && std::convertible_to<B, Operand>;

}  // namespace internal

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SHARDTENSOR_INFIX(symbol, function)                                \
  template <typename A, typename B>                                        \
    requires internal::SomeSharded<A, B>                                   \
  ShardTensor operator symbol(const A& a, const B& b) {                    \
    return function(internal::Lender::lend(a), internal::Lender::lend(b)); \
  }
#define SHARDTENSOR_ARITHMETIC(symbol, function)                                  \
  SHARDTENSOR_INFIX(symbol, function)                                             \
  inline ShardTensor operator symbol##=(const ShardTensor& a, const Operand& b) { \
    return function(a, b, a);                                                     \
  }                                                                               \
  inline ShardTensor operator symbol##=(ShardTensor&& a, const Operand& b) {      \
    internal::check_temporary(#function, a);                                      \
    return function(a, b, a);                                                     \
  }
// NOLINTEND(bugprone-macro-parentheses)

SHARDTENSOR_ARITHMETIC(+, add)
SHARDTENSOR_ARITHMETIC(-, subtract)
SHARDTENSOR_ARITHMETIC(*, multiply)
SHARDTENSOR_ARITHMETIC(/, divide)
SHARDTENSOR_ARITHMETIC(%, remainder)
SHARDTENSOR_ARITHMETIC(&, bitwise_and)
SHARDTENSOR_ARITHMETIC(|, bitwise_or)
SHARDTENSOR_ARITHMETIC(^, bitwise_xor)
SHARDTENSOR_INFIX(==, equal)
SHARDTENSOR_INFIX(!=, not_equal)
SHARDTENSOR_INFIX(<, less)
SHARDTENSOR_INFIX(<=, less_equal)
SHARDTENSOR_INFIX(>, greater)
SHARDTENSOR_INFIX(>=, greater_equal)

#undef SHARDTENSOR_ARITHMETIC
#undef SHARDTENSOR_INFIX

inline ShardTensor operator-(const ShardTensor& x) { return negative(x); }
inline ShardTensor operator~(const ShardTensor& x) { return invert(x); }

}  // namespace shardtensor
