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

// Some other processors' vectors cannot be the elements of an array.
#if HWY_NATIVE_FMA && HWY_ARCH_X86

using WordTag = hn::ScalableTag<uint32_t>;
using PairTag = hn::ScalableTag<uint64_t>;
using Pairs = hn::Vec<PairTag>;

constexpr auto kPairLanes = static_cast<int64_t>(hn::MaxLanes(PairTag()));
// Each round of Philox waits for the one before, so this many vectors take their rounds in turn.
constexpr int64_t kChains = 3;
constexpr int64_t kPhiloxGroup = kChains * kPairLanes;

// Holds Philox's state for one index in each lane. A word is the lower half of a lane, and the
// upper half is ignored.
struct PhiloxLanes {
  HWY_INLINE void advance(Pairs first_key, Pairs second_key) {
    const WordTag words;
    const Pairs first = hn::MulEven(hn::BitCast(words, x0), hn::Set(words, kPhiloxFirstFactor));
    const Pairs second = hn::MulEven(hn::BitCast(words, x2), hn::Set(words, kPhiloxSecondFactor));
    x0 = hn::Xor(hn::ShiftRight<32>(second), hn::Xor(x1, first_key));
    x1 = second;
    x2 = hn::Xor(hn::ShiftRight<32>(first), hn::Xor(x3, second_key));
    x3 = first;
  }

  Pairs x0;
  Pairs x1;
  Pairs x2;
  Pairs x3;
};

// Does what `philox` does for `count` indices, a whole number of groups. They have the same upper
// word, which spares some of the first rounds' work. With `kIsUpperHalfOnly`, the lower half of
// each result is left at 0.
template <bool kIsUpperHalfOnly>
HWY_NOINLINE void draw_bits(int64_t count, uint64_t* bits, const uint64_t* indices, uint64_t call,
                            uint64_t seed) {
  const PairTag d;
  const WordTag words;
  std::array<Pairs, kPhiloxRounds> first_keys;
  std::array<Pairs, kPhiloxRounds> second_keys;
  for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
    first_keys[round] = hn::Set(d, seed + round * kPhiloxFirstStep);
    second_keys[round] = hn::Set(d, (seed >> 32) + round * kPhiloxSecondStep);
  }
  const Pairs upper_word = hn::Set(d, indices[0] >> 32);
  for (int64_t first = 0; first < count; first += kPhiloxGroup) {
    std::array<PhiloxLanes, kChains> states;
#pragma GCC unroll 8
    for (int64_t chain = 0; chain < kChains; ++chain) {
      const Pairs index = hn::LoadU(d, indices + first + chain * kPairLanes);
      states[chain] = {index, upper_word, hn::Set(d, call), hn::Set(d, call >> 32)};
    }
#pragma GCC unroll 10
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
#pragma GCC unroll 8
      for (PhiloxLanes& state : states) state.advance(first_keys[round], second_keys[round]);
    }
#pragma GCC unroll 8
    for (int64_t chain = 0; chain < kChains; ++chain) {
      const auto upper = hn::BitCast(words, hn::ShiftLeft<32>(states[chain].x1));
      const auto both =
          kIsUpperHalfOnly ? upper : hn::OddEven(upper, hn::BitCast(words, states[chain].x0));
      hn::StoreU(hn::BitCast(d, both), d, bits + first + chain * kPairLanes);
    }
  }
}

// The indices of a draw have one call counter and one seed, and nearly always one upper word.
void run_philox(int64_t count, void* results, const void* const* operands) {
  auto* out = static_cast<uint64_t*>(results);
  const auto* index = static_cast<const uint64_t*>(operands[0]);
  const auto* call = static_cast<const uint64_t*>(operands[1]);
  const auto* seed = static_cast<const uint64_t*>(operands[2]);
  uint64_t differences = 0;
  for (int64_t i = 0; i < count; ++i)
    differences |= (index[i] ^ index[0]) >> 32 | (call[i] ^ call[0]) | (seed[i] ^ seed[0]);
  const int64_t body = differences == 0 ? count - count % kPhiloxGroup : 0;
  if (body > 0) draw_bits<false>(body, out, index, call[0], seed[0]);
  for (int64_t i = body; i < count; ++i) out[i] = philox(index[i], call[i], seed[i]);
}

// Values are made in whole units, each of which fills some groups and some vectors of floats.
constexpr int64_t kNormalUnit = 2 * kPhiloxGroup;
constexpr int64_t kNormalBlock = 16 * kNormalUnit;

HWY_INLINE auto words_at(const uint64_t* bits) {
  return hn::BitCast(WordTag(), hn::LoadU(PairTag(), bits));
}

// Reads the words as signed integers, in a unit.
HWY_INLINE auto as_floats(hn::Vec<WordTag> words, float unit) {
  const hn::ScalableTag<float> d;
  return hn::Mul(hn::ConvertTo(d, hn::BitCast(hn::ScalableTag<int32_t>(), words)),
                 hn::Set(d, unit));
}

// The lower half of a radius's bits matters only far out in the tail, where the upper half begins
// with many ones. This draws it for those among the bits of one vector of floats.
HWY_INLINE void complete_far_radii(uint64_t* bits, const uint64_t* indices,
                                   const NormalDraw& draw) {
  constexpr uint32_t kFar = 0xFFF00000;
  const WordTag words;
  const auto greater = hn::Max(words_at(bits), words_at(bits + kPairLanes));
  const auto far = hn::Set(words, kFar);
  if (hn::AllFalse(words, hn::Eq(hn::And(greater, far), far))) return;
  for (int64_t i = 0; i < 2 * kPairLanes; ++i) {
    if (bits[i] >> 32 >= kFar) bits[i] = philox(indices[i], draw.radius_call, draw.seed);
  }
}

// Returns the cosine of an angle, given in units of 2^-32 turns. That is the sine of an angle of at
// most a right one, whose Taylor series ends here to the precision of a float.
HWY_INLINE auto cosine_of_turns(hn::Vec<WordTag> angle) {
  constexpr std::array kSeries = {1 / 6227020800.0F, -1 / 39916800.0F, 1 / 362880.0F, -1 / 5040.0F,
                                  1 / 120.0F,        -1 / 6.0F,        1.0F};
  const WordTag words;
  const auto size = hn::BitCast(words, hn::Abs(hn::BitCast(hn::ScalableTag<int32_t>(), angle)));
  const auto x =
      as_floats(hn::Sub(hn::Set(words, 1U << 30), size), std::numbers::pi_v<float> * 0x1p-31F);
  return hn::Mul(x, polynomial(hn::ScalableTag<float>(), hn::Mul(x, x), kSeries));
}

// Sets `count` values, a whole number of units and at most a block. The loops are kept short, so
// that the processor overlaps several of their turns.
HWY_NOINLINE void draw_normal_block(int64_t count, float* out, const uint64_t* positions,
                                    const NormalDraw& draw) {
  const hn::ScalableTag<float> d;
  const WordTag words;
  alignas(64) std::array<uint64_t, kNormalBlock> bits;
  draw_bits<true>(count, bits.data(), positions, draw.radius_call, draw.seed);
  for (int64_t i = 0; i < count; i += 2 * kPairLanes) {
    complete_far_radii(&bits[i], positions + i, draw);
    // The radius comes from 1 - u, whose bits are those of u inverted. A float holds too few of
    // them near 1, so what it rounds away is added to the logarithm.
    const auto before = hn::Not(words_at(&bits[i]));
    const auto after = hn::Not(words_at(&bits[i + kPairLanes]));
    const auto high = hn::ConcatOdd(words, after, before);
    const auto next = hn::Or(hn::ShiftRight<8>(hn::ShiftLeft<24>(high)),
                             hn::ShiftRight<16>(hn::ConcatEven(words, after, before)));
    const auto coarse = as_floats(hn::ShiftRight<8>(high), 0x1p-24F);
    const auto fine = as_floats(hn::Add(next, hn::Set(words, 1)), 0x1p-48F);
    const auto rounded = hn::Add(coarse, fine);
    hn::StoreU(hn::Add(hn::Log(d, rounded), hn::Add(hn::Sub(coarse, rounded), fine)), d, out + i);
  }
  draw_bits<true>(count, bits.data(), positions, draw.angle_call, draw.seed);
  const auto mean = hn::Set(d, draw.mean);
  const auto stddev = hn::Set(d, draw.stddev);
  for (int64_t i = 0; i < count; i += 2 * kPairLanes) {
    const auto radius = hn::Sqrt(hn::Mul(hn::LoadU(d, out + i), hn::Set(d, -2)));
    const auto angle = hn::ConcatOdd(words, words_at(&bits[i + kPairLanes]), words_at(&bits[i]));
    hn::StoreU(hn::MulAdd(hn::Mul(radius, cosine_of_turns(angle)), stddev, mean), d, out + i);
  }
}

// The indices have the same upper word. The tail is padded, so that it goes through the same code
// as the whole units.
void draw_normals(int64_t count, float* out, const uint64_t* indices, const NormalDraw& draw) {
  const int64_t body = count - count % kNormalUnit;
  for (int64_t first = 0; first < body; first += kNormalBlock)
    draw_normal_block(std::min(kNormalBlock, body - first), out + first, indices + first, draw);
  if (body == count) return;
  std::array<uint64_t, kNormalUnit> last_indices;
  last_indices.fill(indices[body]);
  std::array<float, kNormalUnit> last_values;
  std::copy(indices + body, indices + count, last_indices.begin());
  draw_normal_block(kNormalUnit, last_values.data(), last_indices.data(), draw);
  std::copy_n(last_values.begin(), count - body, out + body);
}

void run_normal(int64_t count, float* out, const int64_t* positions, const NormalDraw& draw) {
  const auto* indices = reinterpret_cast<const uint64_t*>(positions);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    end = std::upper_bound(indices + first, indices + count, indices[first] | UINT32_MAX) - indices;
    draw_normals(end - first, out + first, indices + first, draw);
  }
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
