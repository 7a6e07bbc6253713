#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/host_device.h"

namespace shardtensor::internal {

/// What an elementwise kernel computes. All operands and the result are of one type, except where
/// a comment says otherwise.
enum class Function : uint8_t {
  // Of one operand.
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
  kPowHalf,  ///< The square root, but 0 for -0 and infinity for minus infinity, as `kPow` gives.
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
  kSilu,
  kSiluSlope,
  kSoftplus,
  kBinade,    ///< The greatest power of two up to the magnitude; 1 for 0, infinity and NaN.
  kIsFinite,  ///< From here to `kLessEqual`, the result is a bool.
  kIsNan,
  // Of two.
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
  kGate,     ///< 0 where the first operand is at most 0, and else the second.
  kAddMask,  ///< The sum, or minus infinity if the second operand is that, whatever the first.
  kWeigh,    ///< The product, or 0 if the second operand is that, whatever the first.
  kAnd,
  kOr,
  kXor,
  kMultiplyHigh,  ///< The upper 64 bits of the product.
  // Of three.
  kWhere,  ///< Its first operand is a bool.
  kClip,
  kPhilox,  ///< 64 random bits for an index, a call counter and a seed.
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

/// Whether there is a kernel for operands of this kind.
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
    case kErf:
    case kGelu:
    case kGeluSlope:
    case kSilu:
    case kSiluSlope:
    case kSoftplus:
    case kBinade:
    case kAtan2:
    case kHypot:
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

/// The dtype that a kernel computes `dtype` in. Narrowing its result gives the right one.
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

/// Calls `fn(function)`, with `function` as a type, if it is defined for `kKind`.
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
