// This file holds the vectorised loops for random values. Highway compiles it once for each
// instruction set.

#include "shardtensor/kernels/cpu/random_loops.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "shardtensor/build_options.h"
#include "shardtensor/kernels/portable/philox.h"

#if SHARDTENSOR_WITH_HIGHWAY

#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardtensor/kernels/cpu/random_loops.cc"
#include <hwy/foreach_target.h>
// These headers have to follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "shardtensor/kernels/cpu/vector_math.h"

HWY_BEFORE_NAMESPACE();
namespace shardtensor::internal::HWY_NAMESPACE {

#if HWY_NATIVE_FMA

using PairTag = hn::ScalableTag<uint64_t>;
using Pairs = hn::Vec<PairTag>;

// Does what `philox` does in each lane. A word of the state is the lower half of a lane, and the
// upper half is ignored.
HWY_INLINE Pairs philox_lanes(Pairs index, Pairs call, Pairs seed) {
  const PairTag d;
  const hn::ScalableTag<uint32_t> words;
  const auto times = [words](Pairs x, Pairs factor) HWY_ATTR {
    return hn::MulEven(hn::BitCast(words, x), hn::BitCast(words, factor));
  };
  Pairs x0 = index;
  Pairs x1 = hn::ShiftRight<32>(index);
  Pairs x2 = call;
  Pairs x3 = hn::ShiftRight<32>(call);
#pragma GCC unroll 10
  for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
    const Pairs first = times(x0, hn::Set(d, kPhiloxFirstFactor));
    const Pairs second = times(x2, hn::Set(d, kPhiloxSecondFactor));
    const Pairs first_key = hn::Add(seed, hn::Set(d, round * kPhiloxFirstStep));
    const Pairs second_key =
        hn::Add(hn::ShiftRight<32>(seed), hn::Set(d, round * kPhiloxSecondStep));
    x0 = hn::Xor(hn::ShiftRight<32>(second), hn::Xor(x1, first_key));
    x1 = second;
    x2 = hn::Xor(hn::ShiftRight<32>(first), hn::Xor(x3, second_key));
    x3 = first;
  }
  return hn::BitCast(
      d, hn::OddEven(hn::BitCast(words, hn::ShiftLeft<32>(x1)), hn::BitCast(words, x0)));
}

void run_philox(int64_t count, void* results, const void* const* operands) {
  const PairTag d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  auto* out = static_cast<uint64_t*>(results);
  const auto* index = static_cast<const uint64_t*>(operands[0]);
  const auto* call = static_cast<const uint64_t*>(operands[1]);
  const auto* seed = static_cast<const uint64_t*>(operands[2]);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    hn::StoreU(
        philox_lanes(hn::LoadU(d, index + i), hn::LoadU(d, call + i), hn::LoadU(d, seed + i)), d,
        out + i);
  }
  for (; i < count; ++i) out[i] = philox(index[i], call[i], seed[i]);
}

// This is a whole number of vectors on any processor.
constexpr int64_t kNormalBlock = 256;

// Sets the random bits of `count` positions, a whole number of vectors.
HWY_NOINLINE void draw_bits(int64_t count, uint64_t* bits, const uint64_t* positions, uint64_t call,
                            uint64_t seed) {
  const PairTag d;
  for (int64_t i = 0; i < count; i += static_cast<int64_t>(hn::Lanes(d))) {
    hn::StoreU(philox_lanes(hn::LoadU(d, positions + i), hn::Set(d, call), hn::Set(d, seed)), d,
               bits + i);
  }
}

// Sets `count` values, a whole number of vectors and at most a block.
void draw_normal_block(int64_t count, float* out, const uint64_t* positions,
                       const NormalDraw& draw) {
  alignas(64) std::array<uint64_t, kNormalBlock> of_radius;
  alignas(64) std::array<uint64_t, kNormalBlock> of_angle;
  draw_bits(count, of_radius.data(), positions, draw.radius_call, draw.seed);
  draw_bits(count, of_angle.data(), positions, draw.angle_call, draw.seed);
  const hn::ScalableTag<float> d;
  const hn::ScalableTag<uint32_t> words;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const auto load = [words](const uint64_t* bits)
                        HWY_ATTR { return hn::BitCast(words, hn::LoadU(PairTag(), bits)); };
  const auto scaled = [d](hn::Vec<decltype(words)> whole, float unit) HWY_ATTR {
    return hn::Mul(hn::ConvertTo(d, hn::BitCast(hn::ScalableTag<int32_t>(), whole)),
                   hn::Set(d, unit));
  };
  const auto mean = hn::Set(d, draw.mean);
  const auto stddev = hn::Set(d, draw.stddev);
  for (int64_t i = 0; i < count; i += lanes) {
    // The radius comes from 1 - u, whose bits are those of u inverted. A float holds too few of
    // them near 1, so what it rounds away is added to the logarithm.
    const auto before = hn::Not(load(&of_radius[i]));
    const auto after = hn::Not(load(&of_radius[i + lanes / 2]));
    const auto high = hn::ConcatOdd(words, after, before);
    const auto next = hn::Or(hn::ShiftRight<8>(hn::ShiftLeft<24>(high)),
                             hn::ShiftRight<16>(hn::ConcatEven(words, after, before)));
    const auto coarse = scaled(hn::ShiftRight<8>(high), 0x1p-24F);
    const auto fine = scaled(hn::Add(next, hn::Set(words, 1)), 0x1p-48F);
    const auto rounded = hn::Add(coarse, fine);
    const auto logarithm = hn::Add(hn::Log(d, rounded), hn::Add(hn::Sub(coarse, rounded), fine));
    const auto radius = hn::Sqrt(hn::Mul(logarithm, hn::Set(d, -2)));
    // Read as signed, the bits give the same angle between -pi and pi.
    const auto angle =
        scaled(hn::ConcatOdd(words, load(&of_angle[i + lanes / 2]), load(&of_angle[i])),
               std::numbers::pi_v<float> * 0x1p-31F);
    hn::StoreU(hn::MulAdd(hn::Mul(radius, sine_or_cosine<true>(d, angle)), stddev, mean), d,
               out + i);
  }
}

// The tail is padded, so that it goes through the same code as the whole vectors.
void run_normal(int64_t count, float* out, const int64_t* positions, const NormalDraw& draw) {
  using D = hn::ScalableTag<float>;
  const auto lanes = static_cast<int64_t>(hn::Lanes(D()));
  const auto* indices = reinterpret_cast<const uint64_t*>(positions);
  const int64_t body = count - count % lanes;
  for (int64_t first = 0; first < body; first += kNormalBlock)
    draw_normal_block(std::min(kNormalBlock, body - first), out + first, indices + first, draw);
  if (body == count) return;
  std::array<uint64_t, hn::MaxLanes(D())> last_indices = {};
  std::array<float, hn::MaxLanes(D())> last_values;
  std::copy(indices + body, indices + count, last_indices.begin());
  draw_normal_block(lanes, last_values.data(), last_indices.data(), draw);
  std::copy_n(last_values.begin(), count - body, out + body);
}

DenseLoop find_philox_loop() { return &run_philox; }
NormalLoop find_normal_loop() { return &run_normal; }

#else

DenseLoop find_philox_loop() { return nullptr; }
NormalLoop find_normal_loop() { return nullptr; }

#endif

}  // namespace shardtensor::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtensor::internal {

HWY_EXPORT(find_philox_loop);
HWY_EXPORT(find_normal_loop);

DenseLoop philox_loop() { return HWY_DYNAMIC_DISPATCH(find_philox_loop)(); }

NormalLoop normal_loop() { return HWY_DYNAMIC_DISPATCH(find_normal_loop)(); }

}  // namespace shardtensor::internal
#endif

#else

namespace shardtensor::internal {

DenseLoop philox_loop() { return nullptr; }

NormalLoop normal_loop() { return nullptr; }

}  // namespace shardtensor::internal

#endif
