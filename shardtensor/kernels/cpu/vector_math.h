// This header approximates, on Highway's vectors, the functions that Highway gets wrong at the
// edges. They need a fused multiply-add. The guard lets the file be read once for each instruction
// set.
#if defined(SHARDTENSOR_VECTOR_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTENSOR_VECTOR_MATH_H
#undef SHARDTENSOR_VECTOR_MATH_H
#else
#define SHARDTENSOR_VECTOR_MATH_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "shardtensor/kernels/portable/activation_math.h"

HWY_BEFORE_NAMESPACE();
namespace shardtensor::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Evaluates a polynomial whose highest coefficient comes first. Horner's rule runs on the higher
/// powers in two chains, odd and even, since a single chain would wait for each step.
template <typename D, typename V, typename T, size_t kCount>
HWY_INLINE V polynomial(D d, V x, const std::array<T, kCount>& coefficients) {
  constexpr size_t kPaired = kCount < 6 ? 0 : (kCount - 1) / 2 * 2;
  V result = hn::Set(d, coefficients[0]);
  if constexpr (kPaired > 0) {
    const V square = hn::Mul(x, x);
    V lower = hn::Set(d, coefficients[1]);
#pragma GCC unroll 16
    for (size_t i = 2; i < kPaired; i += 2) {
      result = hn::MulAdd(result, square, hn::Set(d, coefficients[i]));
      lower = hn::MulAdd(lower, square, hn::Set(d, coefficients[i + 1]));
    }
    result = hn::MulAdd(result, x, lower);
  }
#pragma GCC unroll 8
  for (size_t i = std::max<size_t>(kPaired, 1); i < kCount; ++i)
    result = hn::MulAdd(result, x, hn::Set(d, coefficients[i]));
  return result;
}

/// Adding this to a small number rounds it to an integer, which the sum's lowest bits then hold.
template <typename T>
inline constexpr T kRounder = static_cast<T>(sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52);

template <int kBits, typename D, typename V>
HWY_INLINE V bits_shifted_left(D d, V x) {
  return hn::BitCast(d, hn::ShiftLeft<kBits>(hn::BitCast(hn::RebindToUnsigned<D>(), x)));
}

/// These constants are pi / 2 as a sum, and Chebyshev fits in r^2 to (sin(r) / r - 1) / r^2 and
/// (cos(r) - 1) / r^2, for |r| up to pi / 4.
template <typename T>
struct CircularConstants;

template <>
struct CircularConstants<float> {
  static constexpr std::array kQuarterTurn = {0x1.921fb6p+0F, -0x1.777a5cp-25F, -0x1.ee59dap-50F};
  static constexpr std::array kSine = {-0.00019586377F, 0.008332741F, -0.16666664F};
  static constexpr std::array kCosine = {2.4461771e-05F, -0.0013887574F, 0.04166665F, -0.5F};
};

template <>
struct CircularConstants<double> {
  static constexpr std::array kQuarterTurn = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54,
                                              -0x1.f1976b7ed8fbcp-110};
  static constexpr std::array kSine = {1.5917286157176492e-10, -2.5051120107084363e-08,
                                       2.7557316046063308e-06, -0.00019841269836649343,
                                       0.008333333333330877,   -0.16666666666666666};
  static constexpr std::array kCosine = {-1.1367383905173718e-11,
                                         2.0875876278014774e-09,
                                         -2.755731550015062e-07,
                                         2.480158729350233e-05,
                                         -0.0013888888888880528,
                                         0.04166666666666664,
                                         -0.5};
};

/// Splits |x|, up to 39,000, into a number of right angles and a remainder of at most pi / 4, and
/// sets the sine and cosine of the remainder. The result's lowest bits are that number plus
/// `kMoreTurns`. The cosine is 1 minus something small, so it reaches 1 and never exceeds it.
template <int kMoreTurns, typename D, typename V>
HWY_INLINE V reduce_angle(D d, V x, V& sine, V& cosine) {
  using T = hn::TFromD<D>;
  using Constants = CircularConstants<T>;
  V rest = hn::Abs(x);
  const V rounder = hn::Set(d, kRounder<T> + kMoreTurns);
  const V quadrant = hn::MulAdd(rest, hn::Set(d, 2 * std::numbers::inv_pi_v<T>), rounder);
  const V turns = hn::Sub(quadrant, rounder);
  for (const T part : Constants::kQuarterTurn) rest = hn::NegMulAdd(turns, hn::Set(d, part), rest);
  const V square = hn::Mul(rest, rest);
  sine = hn::MulAdd(polynomial(d, square, Constants::kSine), hn::Mul(square, rest), rest);
  cosine = hn::MulAdd(polynomial(d, square, Constants::kCosine), square, hn::Set(d, 1));
  return quadrant;
}

template <typename D, typename V>
HWY_INLINE auto is_odd(D d, V quadrant) {
  const hn::RebindToUnsigned<D> bits;
  return hn::RebindMask(d, hn::TestBit(hn::BitCast(bits, quadrant), hn::Set(bits, 1)));
}

template <bool kIsCosine, typename D, typename V>
HWY_INLINE V sine_or_cosine(D d, V x) {
  V sine;
  V cosine;
  const V quadrant = reduce_angle<kIsCosine ? 1 : 0>(d, x, sine, cosine);
  const V half_turns = bits_shifted_left<8 * sizeof(hn::TFromD<D>) - 2>(d, quadrant);
  const V sign = hn::And(kIsCosine ? half_turns : hn::Xor(half_turns, x), hn::SignBit(d));
  return hn::Xor(hn::IfThenElse(is_odd(d, quadrant), cosine, sine), sign);
}

template <typename D, typename V>
HWY_INLINE V tangent(D d, V x) {
  V sine;
  V cosine;
  const auto is_inverted = is_odd(d, reduce_angle<0>(d, x, sine, cosine));
  return hn::Xor(hn::Div(hn::IfThenElse(is_inverted, hn::Neg(cosine), sine),
                         hn::IfThenElse(is_inverted, sine, cosine)),
                 hn::And(x, hn::SignBit(d)));
}

/// `kReach` is the greatest |x| at which exp(-x^2 / 2) is a normal number, and the functions below
/// hold up to there. `kLn2` is a sum, whose first part is so short that its multiples are exact.
/// `kExponential` is a fit to exp(r), for |r| up to ln(2) / 2. `kTail` is a fit to
/// `tail_over_gaussian` / t with t = 1 / (1 + |x| / 3), as a polynomial in 2 t - 1, in which that
/// is smooth.
template <typename T>
struct NormalConstants;

template <>
struct NormalConstants<float> {
  static constexpr float kReach = 13;
  static constexpr std::array kLn2 = {0.693359375F, -0.00021219444F};
  static constexpr std::array kExponential = {
      0.0013926204F, 0.008363195F, 0.041666556F, 0.16666576F, 0.5F, 1.0F, 1.0F};
  static constexpr std::array kTail = {
      -1.98568145e-05F, -6.72119539e-05F, 0.000320602504F, 0.000337371519F, -0.00231513749F,
      -0.00348679167F,  0.0157532243F,    0.0766724974F,   0.169777363F,    0.243027898F};
};

template <>
struct NormalConstants<double> {
  static constexpr double kReach = 37;
  static constexpr std::array kLn2 = {0x1.62e42fee00000p-1, 1.9082149292705877e-10};
  static constexpr std::array kExponential = {2.51004110820149e-08,
                                              2.7620121717381933e-07,
                                              2.7557268406190795e-06,
                                              2.4801521225986432e-05,
                                              0.00019841269863088255,
                                              0.0013888888917258759,
                                              0.008333333333330055,
                                              0.04166666666662404,
                                              0.16666666666666669,
                                              0.5000000000000001,
                                              1.0,
                                              1.0};
  static constexpr std::array kTail = {
      -3.864189877345343e-10, 2.2216704253335374e-09, -2.862812584443733e-09,
      -8.24310949328691e-09,  2.9087924156226354e-08, -1.37849307639433e-08,
      -8.874331827058095e-08, 1.9687201147553523e-07, 1.5011701400905714e-09,
      -7.513901891086628e-07, 1.2136624160520527e-06, 1.1721298048216343e-06,
      -6.896414518988778e-06, 4.415498337255878e-06,  2.6270887298812672e-05,
      -5.146485368139329e-05, -8.552511395912898e-05, 0.0003486095447885379,
      0.00034253075286498744, -0.002324207080405444,  -0.0034876223410955027,
      0.015754341714331144,   0.07667257332486777,    0.16977732730582976,
      0.24302789671112432};
};

/// Returns exp(a b + small), which has to be a normal number. The product is never rounded, since
/// the result would magnify that error by a b.
template <typename D, typename V>
HWY_INLINE V exp_of_product(D d, V a, V b, V small) {
  using T = hn::TFromD<D>;
  using Constants = NormalConstants<T>;
  const V rounder = hn::Set(d, kRounder<T>);
  const V rounded = hn::MulAdd(hn::Mul(a, b), hn::Set(d, std::numbers::log2e_v<T>), rounder);
  const V exponent = hn::Sub(rounded, rounder);
  const V rest = hn::NegMulAdd(
      exponent, hn::Set(d, Constants::kLn2[1]),
      hn::Add(hn::MulSub(a, b, hn::Mul(exponent, hn::Set(d, Constants::kLn2[0]))), small));
  const hn::RebindToUnsigned<D> bits;
  return hn::BitCast(
      d, hn::Add(
             hn::BitCast(bits, polynomial(d, rest, Constants::kExponential)),
             hn::BitCast(bits, bits_shifted_left<std::numeric_limits<T>::digits - 1>(d, rounded))));
}

/// Returns exp(-x^2 / 2). The compiler leaves out an addition of -0.
template <typename D, typename V>
HWY_INLINE V gaussian(D d, V x) {
  return exp_of_product(d, hn::Mul(x, hn::Set(d, -0.5F)), x, hn::Set(d, -0.0F));
}

/// Returns the normal distribution's probability beyond |x|, divided by `gaussian(x)`.
template <typename D, typename V>
HWY_INLINE V tail_over_gaussian(D d, V x) {
  const V three = hn::Set(d, 3);
  const V t = hn::Div(three, hn::Add(three, hn::Abs(x)));
  return hn::Mul(
      polynomial(d, hn::Sub(hn::Add(t, t), hn::Set(d, 1)), NormalConstants<hn::TFromD<D>>::kTail),
      t);
}

/// These are the coefficients of (erf(x) / x) in x^2, from its Taylor series, for |x| up to a half.
template <typename T>
inline constexpr auto kErfSeries = [] {
  std::array<T, sizeof(T) == 4 ? 6 : 12> coefficients = {};
  double factor = 2 * std::numbers::inv_sqrtpi;
  for (int n = 0; n < std::ssize(coefficients); ++n) {
    coefficients.rbegin()[n] = static_cast<T>(factor / (2 * n + 1));
    factor /= -(n + 1);
  }
  return coefficients;
}();

/// This holds for all `x`.
template <typename D, typename V>
HWY_INLINE V error_function(D d, V x) {
  using T = hn::TFromD<D>;
  const V size = hn::Abs(x);
  // The result is 1 from 6 on.
  const V deviations = hn::Mul(hn::Min(size, hn::Set(d, 6)), hn::Set(d, std::numbers::sqrt2_v<T>));
  const V tail = tail_over_gaussian(d, deviations);
  const V far = hn::NegMulAdd(hn::Add(tail, tail), gaussian(d, deviations), hn::Set(d, 1));
  const V near = hn::Mul(size, polynomial(d, hn::Mul(x, x), kErfSeries<T>));
  return hn::CopySignToAbs(hn::IfThenElse(hn::Ge(size, hn::Set(d, 0.5F)), far, near), x);
}

/// `power` holds where the exponent is at most `kMostExponent` in size, and the result lies within
/// a factor of `kPowerReach` of 1.
inline constexpr int kMostExponent = 64;
template <typename T>
inline constexpr T kPowerReach = static_cast<T>(sizeof(T) == 4 ? 0x1p100 : 0x1p900);

template <typename D, typename V>
HWY_INLINE auto is_within_power_reach(D d, V x) {
  constexpr auto kReach = kPowerReach<hn::TFromD<D>>;
  return hn::And(hn::Ge(x, hn::Set(d, 1 / kReach)), hn::Le(x, hn::Set(d, kReach)));
}

/// These are the coefficients of 2 (atanh(s) / s - 1) / s^2 in s^2, from its Taylor series, for |s|
/// up to 0.172.
template <typename T>
inline constexpr auto kLogSeries = [] {
  std::array<T, sizeof(T) == 4 ? 5 : 10> coefficients = {};
  for (int n = 0; n < std::ssize(coefficients); ++n)
    coefficients.rbegin()[n] = static_cast<T>(2.0 / (2 * n + 3));
  return coefficients;
}();

/// Returns exp(y log(x)), or 0 if `x` is out of reach. The logarithm and the product are kept as
/// sums of two numbers, since the result would magnify their rounding. It needs Highway's
/// math-inl.h.
template <typename D, typename V>
HWY_INLINE V fractional_power(D d, V x, V y) {
  using T = hn::TFromD<D>;
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  const hn::RebindToUnsigned<D> bits;
  const V one = hn::Set(d, 1);
  // This splits x into a power of two and a factor between the square roots of 1/2 and 2.
  const auto biased = hn::ShiftRight<kFractionBits>(
      hn::BitCast(bits, hn::Mul(x, hn::Set(d, std::numbers::sqrt2_v<T>))));
  const V factor = hn::Mul(
      x, hn::BitCast(d, hn::ShiftLeft<kFractionBits>(hn::Sub(hn::Set(bits, 2 * kBias), biased))));
  const V exponent = hn::Sub(hn::Or(hn::BitCast(d, biased), hn::Set(d, kRounder<T>)),
                             hn::Set(d, kRounder<T> + kBias));
  // The factor's logarithm is 2 atanh(s), with s = (factor - 1) / (factor + 1).
  const V excess = hn::Sub(factor, one);
  const V inverse = hn::Div(one, hn::Add(factor, one));
  const V s = hn::Mul(excess, inverse);
  const V doubled = hn::Add(s, s);
  const V s_error = hn::Mul(hn::NegMulAdd(s, excess, hn::Sub(excess, doubled)), inverse);
  const V square = hn::Mul(s, s);
  const V rest = hn::MulAdd(hn::Mul(square, s), polynomial(d, square, kLogSeries<T>),
                            hn::Mul(hn::Add(s_error, s_error), hn::Add(one, square)));
  const V of_exponent = hn::Mul(exponent, hn::Set(d, NormalConstants<T>::kLn2[0]));
  const V log_high = hn::Add(of_exponent, doubled);
  const V log_low = hn::MulAdd(exponent, hn::Set(d, NormalConstants<T>::kLn2[1]),
                               hn::Add(hn::Add(hn::Sub(of_exponent, log_high), doubled), rest));
  const V high = hn::Mul(y, log_high);
  const V low = hn::MulAdd(y, log_low, hn::MulSub(y, log_high, high));
  const V sum = hn::Add(high, low);
  // The limit is within the range of `Exp`, and gives a result that is out of reach.
  const V result = hn::Exp(d, hn::Min(sum, hn::Set(d, sizeof(T) == 4 ? 80 : 700)));
  return hn::IfThenElseZero(is_within_power_reach(d, x),
                            hn::MulAdd(result, hn::Add(hn::Sub(high, sum), low), result));
}

/// Returns x^y for a whole `y`, by squaring. Each product is kept as a sum of two numbers, so the
/// result is exact whenever the dtype can hold it.
template <typename D, typename V>
HWY_INLINE V power_by_squaring(D d, V x, V y) {
  const V zero = hn::Zero(d);
  const V one = hn::Set(d, 1);
  V high = one;
  V low = zero;
  V x_low = zero;
  V count = hn::IfThenElseZero(hn::Le(hn::Abs(y), hn::Set(d, kMostExponent)), hn::Abs(y));
  while (!hn::AllFalse(d, hn::Ge(count, one))) {
    const V half = hn::Mul(count, hn::Set(d, 0.5F));
    count = hn::Trunc(half);
    const auto is_factor = hn::Ne(count, half);
    const V product = hn::Mul(high, x);
    const V error = hn::MulAdd(low, x, hn::MulAdd(high, x_low, hn::MulSub(high, x, product)));
    high = hn::IfThenElse(is_factor, product, high);
    low = hn::IfThenElse(is_factor, error, low);
    const V square = hn::Mul(x, x);
    x_low = hn::MulAdd(hn::Add(x, x), x_low, hn::MulSub(x, x, square));
    x = square;
  }
  const V inverse = hn::Div(one, high);
  const V shortfall = hn::NegMulAdd(inverse, low, hn::NegMulAdd(inverse, high, one));
  return hn::IfThenElse(hn::Lt(y, zero), hn::MulAdd(inverse, shortfall, inverse),
                        hn::Add(high, low));
}

template <typename D, typename V>
HWY_INLINE V power(D d, V x, V y) {
  const auto is_whole = hn::Eq(y, hn::Trunc(y));
  const V of_others = hn::AllTrue(d, is_whole) ? x : fractional_power(d, x, y);
  return hn::AllFalse(d, is_whole)
             ? of_others
             : hn::IfThenElse(is_whole, power_by_squaring(d, x, y), of_others);
}

/// Returns t / (t + 2) for t = exp(2 |x|) - 1, with the sign of `x`. It holds for all `x`.
template <typename D, typename V>
HWY_INLINE V hyperbolic_tangent(D d, V x) {
  using T = hn::TFromD<D>;
  using Constants = NormalConstants<T>;
  // The result is 1 from here on. A NaN is not greater, and so passes through.
  const V limit = hn::Set(d, 20);
  const V size = hn::IfThenElse(hn::Gt(hn::Abs(x), limit), limit, hn::Abs(x));
  const V doubled = hn::Add(size, size);
  // The sum's lowest bits are those of the exponent of a power of two.
  const V rounder = hn::Set(d, kRounder<T> + (std::numeric_limits<T>::max_exponent - 1));
  const V rounded = hn::MulAdd(size, hn::Set(d, 2 * std::numbers::log2e_v<T>), rounder);
  const V exponent = hn::Sub(rounded, rounder);
  V rest = doubled;
  for (const T part : Constants::kLn2) rest = hn::NegMulAdd(exponent, hn::Set(d, part), rest);
  std::array<T, Constants::kExponential.size() - 2> higher_terms;
  std::copy_n(Constants::kExponential.begin(), higher_terms.size(), higher_terms.begin());
  const V of_rest = hn::MulAdd(polynomial(d, rest, higher_terms), hn::Mul(rest, rest), rest);
  const V scale = bits_shifted_left<std::numeric_limits<T>::digits - 1>(d, rounded);
  const V one = hn::Set(d, 1);
  return hn::CopySignToAbs(hn::Div(hn::MulAdd(of_rest, scale, hn::Sub(scale, one)),
                                   hn::MulAdd(of_rest, scale, hn::Add(scale, one))),
                           x);
}

template <typename D, typename V>
HWY_INLINE V vector_gelu(D d, V x) {
  // The Gaussian is multiplied in last, since the tail alone may be subnormal.
  const V factor = hn::Mul(hn::Abs(x), tail_over_gaussian(d, x));
  return hn::CopySign(hn::NegMulAdd(factor, gaussian(d, x), hn::Max(x, hn::Zero(d))), x);
}

template <typename D, typename V>
HWY_INLINE V vector_gelu_slope(D d, V x) {
  const V peak =
      hn::Set(d, static_cast<hn::TFromD<D>>(std::numbers::inv_sqrtpi / std::numbers::sqrt2));
  const V on_left =
      hn::Mul(hn::NegMulAdd(hn::Abs(x), peak, tail_over_gaussian(d, x)), gaussian(d, x));
  // The fit may be an ulp off at 0, where the slope is exactly a half.
  const V half = hn::Set(d, 0.5F);
  return hn::IfThenElse(
      hn::Lt(x, hn::Zero(d)), on_left,
      hn::IfThenElse(hn::Eq(x, hn::Zero(d)), half, hn::Sub(hn::Set(d, 1), on_left)));
}

/// Up to this |x|, the exponential in the tanh form of GELU is a normal number. That form and its
/// slope hold from minus this on.
template <typename T>
inline constexpr T kGeluTanhVectorReach = static_cast<T>(sizeof(T) == 4 ? 9.9 : 21);

/// Returns exp(-z) at a `size` within reach, for the z that activation_math.h describes.
template <typename D, typename V>
HWY_INLINE V gelu_tanh_odds(D d, V size) {
  using T = hn::TFromD<D>;
  constexpr auto kLinear = static_cast<T>(sizeof(T) == 4 ? 0x1.9884p+0 : kGeluLinear);
  constexpr auto kCubic = static_cast<T>(kGeluCubic);
  const V linear = hn::Set(d, kLinear);
  const V cubic = hn::Set(d, kCubic);
  const V square = hn::Mul(size, size);
  const V ratio = hn::MulAdd(cubic, square, linear);
  const V low_terms =
      hn::MulAdd(hn::Set(d, static_cast<T>(kGeluCubic - kCubic + kGeluCubicLow)), square,
                 hn::Set(d, static_cast<T>(kGeluLinear - kLinear + kGeluLinearLow)));
  const V ratio_error = hn::Add(hn::MulAdd(cubic, square, hn::Sub(linear, ratio)),
                                hn::MulAdd(cubic, hn::MulSub(size, size, square), low_terms));
  const V negated = hn::Neg(size);
  return exp_of_product(d, negated, ratio, hn::Mul(negated, ratio_error));
}

template <typename D, typename V>
HWY_INLINE V vector_gelu_tanh(D d, V x) {
  const V size = hn::Min(hn::Abs(x), hn::Set(d, kGeluTanhVectorReach<hn::TFromD<D>>));
  const V odds = gelu_tanh_odds(d, size);
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::Mul(x, odds), x),
                 hn::Add(hn::Set(d, 1), odds));
}

template <typename D, typename V>
HWY_INLINE V vector_gelu_tanh_slope(D d, V x) {
  using T = hn::TFromD<D>;
  const V one = hn::Set(d, 1);
  const V size = hn::Min(hn::Abs(x), hn::Set(d, kGeluTanhVectorReach<T>));
  const V odds = gelu_tanh_odds(d, size);
  const V gate = hn::Div(one, hn::Add(one, odds));
  const V growth =
      hn::Mul(size, hn::MulAdd(hn::Mul(size, size), hn::Set(d, static_cast<T>(3 * kGeluCubic)),
                               hn::Set(d, static_cast<T>(kGeluLinear + kGeluLinearLow))));
  const V on_left = hn::Mul(hn::Mul(odds, gate), hn::NegMulAdd(growth, gate, one));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), on_left, hn::Sub(one, on_left));
}

}  // namespace shardtensor::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
