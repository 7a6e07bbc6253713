#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/host_device.h"

namespace shardtensor::internal {

/// A `Function` says what an elementwise kernel computes. All operands and the result have one
/// type, except where a comment says otherwise.
enum class Function : uint8_t {
  // These functions take one operand.
  kNegative,
  kAbs,
  kSign,
  kInvert,
  kConj,
  kFloor,
  kCeil,
  kTrunc,
  kRound,
  kSqrt,
  /// This is the square root, but -0 gives 0 and minus infinity gives infinity, as with `kPow`.
  kPowHalf,
  kPowMinusHalf,  ///< This is 1 over `kPowHalf`.
  kOneMinusSquare,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kLog2,
  kLog10,
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh,
  kTanh,
  kAsinh,
  kAcosh,
  kAtanh,
  kSigmoid,
  kErf,
  kGelu,
  kGeluSlope,
  kGeluTanh,
  kSilu,
  kSiluSlope,
  kSoftplus,
  /// This is the greatest power of two up to the magnitude, or 1 for 0, infinity and NaN.
  kBinade,
  kIsFinite,  ///< From here to `kLessEqual`, the result is a bool.
  kIsNan,
  // These functions take two operands.
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kRemainder,
  kPow,
  kMinimum,
  kMaximum,
  kAtan2,
  kHypot,
  kCopySign,
  kLogAddExp,
  /// This is the slope of `kGeluTanh` at the first operand, times the second operand.
  kGeluTanhGradient,
  kGate,  ///< This is 0 where the first operand is at most 0, and the second operand elsewhere.
  /// This is the sum, but a second operand of minus infinity always gives minus infinity.
  kAddMask,
  kWeigh,  ///< This is the product, but a second operand of 0 always gives 0.
  kAnd,
  kOr,
  kXor,
  kShiftLeft,  ///< A count that is negative or too large shifts all the bits out.
  kShiftRight,
  kMultiplyHigh,  ///< This is the upper 64 bits of the product.
  // These functions take three operands.
  kWhere,  ///< The first operand is a bool.
  kClip,
  /// This is the neighbour of the first operand that lies towards the second. The third is the
  /// number of significant bits of their dtype, which may be narrower than the working one.
  kNextAfter,
  kPhilox,  ///< This gives 64 random bits for an index, a call counter and a seed.
};

inline constexpr int kFunctionCount = static_cast<int>(Function::kPhilox) + 1;
inline constexpr int kMostOperands = 3;

constexpr int arity_of(Function function) {
  if (function < Function::kEqual) return 1;
  return function < Function::kWhere ? 2 : 3;
}

constexpr bool is_predicate(Function function) {
  return function >= Function::kIsFinite && function <= Function::kLessEqual;
}

/// Returns whether the function has a kernel for operands of this kind.
constexpr bool is_defined_for(Function function, Kind kind) {
  using enum Function;
  switch (function) {
    case kEqual:
    case kNotEqual:
    case kLess:
    case kLessEqual:
    case kAdd:
    case kMultiply:
    case kMinimum:
    case kMaximum:
    case kWhere:
    case kClip:
      return true;
    case kInvert:
    case kAnd:
    case kOr:
    case kXor:
      return kind < Kind::kFloat;
    case kShiftLeft:
    case kShiftRight:
      return kind == Kind::kSigned || kind == Kind::kUnsigned;
    case kNegative:
    case kSign:
    case kSubtract:
    case kPow:
      return kind != Kind::kBool;
    case kAbs:
    case kFloorDivide:
    case kRemainder:
      return kind != Kind::kBool && kind != Kind::kComplex;
    case kFloor:
    case kCeil:
    case kTrunc:
    case kRound:
    case kPowHalf:
    case kPowMinusHalf:
    case kErf:
    case kGelu:
    case kGeluSlope:
    case kGeluTanh:
    case kGeluTanhGradient:
    case kSilu:
    case kSiluSlope:
    case kSoftplus:
    case kBinade:
    case kAtan2:
    case kHypot:
    case kCopySign:
    case kLogAddExp:
    case kNextAfter:
    case kGate:
    case kAddMask:
    case kWeigh:
      return kind == Kind::kFloat;
    case kConj:
      return kind == Kind::kComplex;
    case kMultiplyHigh:
    case kPhilox:
      return kind == Kind::kUnsigned;
    default:
      return kind >= Kind::kFloat;
  }
}

/// Returns the dtype in which kernels compute `dtype`. Narrowing that result gives the right
/// answer.
constexpr DType working_dtype(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
    case DType::kInt16:
    case DType::kUInt8:
    case DType::kUInt16:
      return DType::kInt32;
    case DType::kUInt32:
      return DType::kUInt64;
    case DType::kFloat16:
    case DType::kBFloat16:
      return DType::kFloat32;
    default:
      return dtype;
  }
}

template <Function kFunction>
using FunctionConstant = std::integral_constant<Function, kFunction>;

/// Calls `fn(function)`, with `function` passed as a `FunctionConstant`, if it is defined for
/// `kKind`.
template <Kind kKind, int kLow = 0, int kHigh = kFunctionCount, typename Fn>
SHARDTENSOR_FN SHARDTENSOR_INLINE void dispatch_function(Function function, const Fn& fn) {
  if constexpr (kHigh - kLow > 1) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    static_cast<int>(function) < kMiddle ? dispatch_function<kKind, kLow, kMiddle>(function, fn)
                                         : dispatch_function<kKind, kMiddle, kHigh>(function, fn);
  } else if constexpr (is_defined_for(static_cast<Function>(kLow), kKind)) {
    fn(FunctionConstant<static_cast<Function>(kLow)>());
  }
}

}  // namespace shardtensor::internal
