// Highway compiles this file once for each instruction set, and picks one at run time.

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "shardtensor/kernels/cpu/dense_loops.h"

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardtensor/kernels/cpu/vector_loops.cc"
#include <hwy/foreach_target.h>
// These have to follow it.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardtensor::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using enum Function;

// The CPU's own prefetcher stops at each page. The address need not be valid.
HWY_INLINE void prefetch_after(const void* data) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + 2048));
}

// As `combined`: NaN wins, and -0 is less than 0.
template <bool kIsMax, typename V>
HWY_INLINE V extreme(V a, V b) {
  const V ordered = kIsMax ? hn::IfThenElse(hn::Eq(a, b), hn::And(a, b), hn::Max(a, b))
                           : hn::IfThenElse(hn::Eq(a, b), hn::Or(a, b), hn::Min(a, b));
  return hn::IfThenElse(hn::Or(hn::IsNaN(a), hn::IsNaN(b)), hn::Add(a, b), ordered);
}

template <typename D, typename V>
HWY_INLINE V bell(D d, V x) {
  return hn::Exp(d, hn::Mul(hn::Mul(x, x), hn::Set(d, -0.5F)));
}

// The tail over t exp(-x^2 / 2), for t = 1 / (1 + |x| / 3), is smooth in t. These are the terms of
// a least-squares fit to it in 2 t - 1, whose relative error is under 1e-7 for |x| up to 13.
template <typename D, typename V>
HWY_INLINE V single_normal_cdf(D d, V x) {
  constexpr std::array kTerms = {
      -1.98568145e-05F, -6.72119539e-05F, 0.000320602504F, 0.000337371519F, -0.00231513749F,
      -0.00348679167F,  0.0157532243F,    0.0766724974F,   0.169777363F,    0.243027898F};
  const V one = hn::Set(d, 1);
  const V three = hn::Set(d, 3);
  const V t = hn::Div(three, hn::Add(three, hn::Abs(x)));
  const V u = hn::Sub(hn::Add(t, t), one);
  V fit = hn::Zero(d);
  for (const float term : kTerms) fit = hn::MulAdd(fit, u, hn::Set(d, term));
  const V tail = hn::Mul(hn::Mul(fit, t), bell(d, x));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail));
}

template <Function kFunction, typename D, typename V>
HWY_INLINE V compute(D d, V a, V b) {
  const V one = hn::Set(d, 1);
  V result = a;
  if constexpr (kFunction == kNegative) result = hn::Neg(a);
  if constexpr (kFunction == kAbs) result = hn::Abs(a);
  if constexpr (kFunction == kTrunc) result = hn::Trunc(a);
  if constexpr (kFunction == kSqrt) result = hn::Sqrt(a);
  if constexpr (kFunction == kExp) result = hn::Exp(d, a);
  if constexpr (kFunction == kLog) result = hn::Log(d, a);
  if constexpr (kFunction == kExpm1) result = hn::Expm1(d, a);
  if constexpr (kFunction == kLog1p) result = hn::Log1p(d, a);
  if constexpr (kFunction == kTan) result = hn::Div(hn::Sin(d, a), hn::Cos(d, a));
  if constexpr (kFunction == kAsin) result = hn::Asin(d, a);
  if constexpr (kFunction == kAcos) result = hn::Acos(d, a);
  if constexpr (kFunction == kAtan) result = hn::Atan(d, a);
  if constexpr (kFunction == kGelu) result = hn::Mul(a, single_normal_cdf(d, a));
  if constexpr (kFunction == kGeluSlope) {
    const V peak = hn::Set(d, static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2));
    result = hn::MulAdd(hn::Mul(a, peak), bell(d, a), single_normal_cdf(d, a));
  }
  if constexpr (kFunction == kSin) result = hn::Sin(d, a);
  if constexpr (kFunction == kCos) result = hn::Cos(d, a);
  if constexpr (kFunction == kTanh) result = hn::Tanh(d, a);
  if constexpr (kFunction == kSigmoid || kFunction == kSilu) {
    result = hn::Div(kFunction == kSilu ? a : one, hn::Add(one, hn::Exp(d, hn::Neg(a))));
  }
  if constexpr (kFunction == kSoftplus) {
    result = hn::Add(hn::Max(a, hn::Zero(d)), hn::Log1p(d, hn::Exp(d, hn::Neg(hn::Abs(a)))));
  }
  if constexpr (kFunction == kAdd) result = hn::Add(a, b);
  if constexpr (kFunction == kSubtract) result = hn::Sub(a, b);
  if constexpr (kFunction == kMultiply) result = hn::Mul(a, b);
  if constexpr (kFunction == kDivide) result = hn::Div(a, b);
  if constexpr (kFunction == kMinimum) result = extreme<false>(a, b);
  if constexpr (kFunction == kMaximum) result = extreme<true>(a, b);
  if constexpr (kFunction == kGate) result = hn::IfThenZeroElse(hn::Le(a, hn::Zero(d)), b);
  return result;
}

// Highway's approximations hold for operands from the first of these to the second.
template <Function kFunction, typename T>
constexpr std::array<T, 2> valid_range() {
  using Limits = std::numeric_limits<T>;
  constexpr T kLargestExponent = sizeof(T) == 4 ? 87 : 706;
  if (kFunction == kExp) return {-Limits::infinity(), kLargestExponent};
  if (kFunction == kLog) return {Limits::min(), Limits::max()};
  if (kFunction == kLog1p) return {0, Limits::max()};
  if (kFunction == kSin || kFunction == kCos || kFunction == kTan) return {-39000, 39000};
  if (kFunction == kAsin || kFunction == kAcos) return {-1, 1};
  if (kFunction == kGelu || kFunction == kGeluSlope) return {-13, 13};
  return {-kLargestExponent, kLargestExponent};
}

template <Function kFunction, typename D, typename T>
HWY_INLINE void compute_vector(D d, T* out, const T* a, const T* b) {
  const auto first = hn::LoadU(d, a);
  const auto result = compute<kFunction>(d, first, hn::LoadU(d, b));
  if constexpr (kFunction >= kExp && kFunction <= kSoftplus) {
    constexpr std::array<T, 2> kRange = valid_range<kFunction, T>();
    if (!hn::AllTrue(d, hn::And(hn::Ge(first, hn::Set(d, kRange[0])),
                                hn::Le(first, hn::Set(d, kRange[1]))))) {
      std::array<T, hn::MaxLanes(D())> lanes;
      hn::StoreU(first, d, lanes.data());
      hn::StoreU(result, d, out);
      for (size_t lane = 0; lane < hn::Lanes(d); ++lane) {
        if (lanes[lane] >= kRange[0] && lanes[lane] <= kRange[1]) continue;
        const void* operand = &lanes[lane];
        scalar_loop(kFunction, dtype_of<T>())(1, out + lane, &operand);
      }
      return;
    }
  }
  hn::StoreU(result, d, out);
}

template <Function kFunction, typename T>
HWY_NOINLINE void run_whole_vectors(int64_t count, T* out, const T* a, const T* b) {
  const hn::ScalableTag<T> d;
  for (int64_t i = 0; i < count; i += static_cast<int64_t>(hn::Lanes(d))) {
    prefetch_after(a + i);
    prefetch_after(b + i);
    prefetch_after(out + i);
    compute_vector<kFunction>(d, out + i, a + i, b + i);
  }
}

// The tail goes through the same code, padded.
template <Function kFunction, typename T>
void run(int64_t count, void* results, const void* const* operands) {
  using D = hn::ScalableTag<T>;
  auto* out = static_cast<T*>(results);
  const auto* a = static_cast<const T*>(operands[0]);
  const auto* b = static_cast<const T*>(operands[arity_of(kFunction) - 1]);
  const int64_t tail = count % static_cast<int64_t>(hn::Lanes(D()));
  const int64_t body = count - tail;
  run_whole_vectors<kFunction>(body, out, a, b);
  if (tail == 0) return;
  std::array<T, hn::MaxLanes(D())> first;
  first.fill(1);
  auto second = first;
  std::copy_n(a + body, tail, first.begin());
  std::copy_n(b + body, tail, second.begin());
  run_whole_vectors<kFunction>(tail, first.data(), first.data(), second.data());
  std::copy_n(first.begin(), tail, out + body);
}

// The compiler vectorises these for the instruction set.
template <Function kFunction, typename T>
void compare(int64_t count, void* results, const void* const* operands) {
  auto* out = static_cast<bool*>(results);
  const auto* a = static_cast<const T*>(operands[0]);
  const auto* b = static_cast<const T*>(operands[1]);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    out[i] = kFunction == kEqual ? a[i] == b[i] : kFunction == kLess ? a[i] < b[i] : a[i] <= b[i];
  }
}

template <typename T>
void choose(int64_t count, void* results, const void* const* operands) {
  auto* out = static_cast<T*>(results);
  const auto* condition = static_cast<const uint8_t*>(operands[0]);
  const auto* a = static_cast<const T*>(operands[1]);
  const auto* b = static_cast<const T*>(operands[2]);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T yes = a[i];
    const T no = b[i];
    out[i] = condition[i] != 0 ? yes : no;
  }
}

template <typename T>
DenseLoop loop_for(Function function) {
  DenseLoop loop = nullptr;
  dispatch_function<Kind::kFloat>(function, [&]<Function kFunction>(FunctionConstant<kFunction>) {
    constexpr std::array kByHighway = {
        kNegative, kAbs,      kTrunc,    kSqrt,   kExp,     kExpm1,   kLog,     kLog1p, kSin,
        kCos,      kTan,      kAsin,     kAcos,   kAtan,    kTanh,    kSigmoid, kSilu,  kSoftplus,
        kAdd,      kSubtract, kMultiply, kDivide, kMinimum, kMaximum, kGate};
    constexpr bool kIsSingleGelu =
        (kFunction == kGelu || kFunction == kGeluSlope) && sizeof(T) == 4;
    if constexpr (std::ranges::count(kByHighway, kFunction) != 0 || kIsSingleGelu)
      loop = &run<kFunction, T>;
    if constexpr (kFunction == kEqual || kFunction == kLess || kFunction == kLessEqual)
      loop = &compare<kFunction, T>;
    if constexpr (kFunction == kWhere) loop = &choose<T>;
  });
  return loop;
}

DenseLoop find_loop(Function function, bool is_double) {
  return is_double ? loop_for<double>(function) : loop_for<float>(function);
}

template <typename T>
HWY_INLINE auto load_as_doubles(const T* terms) {
  const hn::ScalableTag<double> d;
  if constexpr (std::is_same_v<T, double>) {
    return hn::LoadU(d, terms);
  } else {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<T, decltype(d)>(), terms));
  }
}

template <Function kFunction, typename T>
void accumulate(int64_t count, void* totals, const void* terms) {
  const hn::ScalableTag<double> d;
  const hn::CappedTag<double, 1> single;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  auto* out = static_cast<double*>(totals);
  const auto* in = static_cast<const T*>(terms);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    hn::StoreU(compute<kFunction>(d, hn::LoadU(d, out + i), load_as_doubles(in + i)), d, out + i);
  }
  for (; i < count; ++i) {
    out[i] =
        hn::GetLane(compute<kFunction>(single, hn::Set(single, out[i]), hn::Set(single, in[i])));
  }
}

// Several running results hide each other's latency.
template <Function kFunction, typename T>
void fold(int64_t count, void* total, const void* terms) {
  using D = hn::ScalableTag<double>;
  const D d;
  const hn::CappedTag<double, 1> single;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const auto* in = static_cast<const T*>(terms);
  auto result = hn::Set(single, *static_cast<double*>(total));
  int64_t i = 0;
  if (count >= 4 * lanes) {
    auto first = load_as_doubles(in);
    auto second = load_as_doubles(in + lanes);
    auto third = load_as_doubles(in + 2 * lanes);
    auto fourth = load_as_doubles(in + 3 * lanes);
    for (i = 4 * lanes; i + 4 * lanes <= count; i += 4 * lanes) {
      for (int64_t line = 0; line < 4 * lanes; line += 64 / sizeof(T))
        prefetch_after(in + i + line);
      first = compute<kFunction>(d, first, load_as_doubles(in + i));
      second = compute<kFunction>(d, second, load_as_doubles(in + i + lanes));
      third = compute<kFunction>(d, third, load_as_doubles(in + i + 2 * lanes));
      fourth = compute<kFunction>(d, fourth, load_as_doubles(in + i + 3 * lanes));
    }
    std::array<double, hn::MaxLanes(D())> parts;
    hn::StoreU(compute<kFunction>(d, compute<kFunction>(d, first, second),
                                  compute<kFunction>(d, third, fourth)),
               d, parts.data());
    for (int64_t lane = 0; lane < lanes; ++lane)
      result = compute<kFunction>(single, result, hn::Set(single, parts[lane]));
  }
  for (; i < count; ++i) result = compute<kFunction>(single, result, hn::Set(single, in[i]));
  *static_cast<double*>(total) = hn::GetLane(result);
}

template <typename T>
ReduceLoops reduce_loops_for(ReduceOp op) {
  if (op == ReduceOp::kSum) return {&fold<kAdd, T>, &accumulate<kAdd, T>};
  if (op == ReduceOp::kMin) return {&fold<kMinimum, T>, &accumulate<kMinimum, T>};
  if (op == ReduceOp::kMax) return {&fold<kMaximum, T>, &accumulate<kMaximum, T>};
  return {};
}

ReduceLoops find_reduce_loops(ReduceOp op, bool is_double) {
  return is_double ? reduce_loops_for<double>(op) : reduce_loops_for<float>(op);
}

}  // namespace shardtensor::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtensor::internal {

HWY_EXPORT(find_loop);
HWY_EXPORT(find_reduce_loops);

DenseLoop vector_loop(Function function, DType dtype) {
  if (dtype != DType::kFloat32 && dtype != DType::kFloat64) return nullptr;
  return HWY_DYNAMIC_DISPATCH(find_loop)(function, dtype == DType::kFloat64);
}

ReduceLoops vector_reduce_loops(ReduceOp op, DType terms) {
  if (terms != DType::kFloat32 && terms != DType::kFloat64) return {};
  return HWY_DYNAMIC_DISPATCH(find_reduce_loops)(op, terms == DType::kFloat64);
}

}  // namespace shardtensor::internal
#endif
