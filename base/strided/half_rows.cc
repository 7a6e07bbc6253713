#include "shardtensor/base/strided/half_rows.h"

#include "shardtensor/base/strided/half_math.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace shardtensor::internal {
namespace {

template <typename Half>
void widen_plainly(float* __restrict to, const Half* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = half_to_float(from[i]);
}

template <typename Half>
void narrow_plainly(Half* __restrict to, const float* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = float_to_half<Half>(from[i]);
}

#ifdef __x86_64__

// The instructions treat the payload of a NaN differently, so a stretch that has one is converted
// again by the plain loop. That costs less than mending each vector.
constexpr int64_t kHalvesPerStep = 16;
// Callers convert a block at a time, and then work on it while the next one arrives.
constexpr int64_t kHalfPrefetchBytes = 2048;

SHARDTENSOR_HALF_VECTORS inline __m256 widened_vector(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

SHARDTENSOR_HALF_VECTORS inline __m256 widened_vector(const BFloat16* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

SHARDTENSOR_HALF_VECTORS inline __m256i rounded_upper_halves(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  return _mm256_srli_epi32(
      _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd), 16);
}

template <typename Half>
SHARDTENSOR_HALF_VECTORS void widen_in_vectors(float* to, const Half* from, int64_t count) {
  __m256 nans = _mm256_setzero_ps();
  int64_t done = 0;
  for (; done + kHalvesPerStep <= count; done += kHalvesPerStep) {
    prefetch_beyond(from + done, kHalfPrefetchBytes);
    const __m256 first = widened_vector(from + done);
    const __m256 second = widened_vector(from + done + 8);
    _mm256_storeu_ps(to + done, first);
    _mm256_storeu_ps(to + done + 8, second);
    if constexpr (std::is_same_v<Half, Float16>)
      nans = _mm256_or_ps(nans, _mm256_cmp_ps(first, second, _CMP_UNORD_Q));
  }
  if (_mm256_movemask_ps(nans) != 0) done = 0;
  widen_plainly(to + done, from + done, count - done);
}

template <typename Half>
SHARDTENSOR_HALF_VECTORS void narrow_in_vectors(Half* to, const float* from, int64_t count) {
  __m256 nans = _mm256_setzero_ps();
  int64_t done = 0;
  for (; done + kHalvesPerStep <= count; done += kHalvesPerStep) {
    prefetch_beyond(to + done, kHalfPrefetchBytes);
    const __m256 first = _mm256_loadu_ps(from + done);
    const __m256 second = _mm256_loadu_ps(from + done + 8);
    nans = _mm256_or_ps(nans, _mm256_cmp_ps(first, second, _CMP_UNORD_Q));
    if constexpr (std::is_same_v<Half, Float16>) {
      auto* vectors = reinterpret_cast<__m128i*>(to + done);
      _mm_storeu_si128(vectors, _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
      _mm_storeu_si128(vectors + 1, _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
    } else {
      // Packing interleaves the two vectors in groups of four.
      const __m256i packed =
          _mm256_packus_epi32(rounded_upper_halves(first), rounded_upper_halves(second));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + done),
                          _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
    }
  }
  if (_mm256_movemask_ps(nans) != 0) done = 0;
  narrow_plainly(to + done, from + done, count - done);
}

#endif

template <typename Half>
void widen_row_of(float* to, const void* from, int64_t count) {
#ifdef __x86_64__
  if (has_half_vectors()) return widen_in_vectors(to, static_cast<const Half*>(from), count);
#endif
  widen_plainly(to, static_cast<const Half*>(from), count);
}

template <typename Half>
void narrow_row_to(void* to, const float* from, int64_t count) {
#ifdef __x86_64__
  if (has_half_vectors()) return narrow_in_vectors(static_cast<Half*>(to), from, count);
#endif
  narrow_plainly(static_cast<Half*>(to), from, count);
}

}  // namespace

#ifdef __x86_64__
bool has_half_vectors() {
  static const bool has_both = [] {
    __builtin_cpu_init();
    // Not every compiler's __builtin_cpu_supports knows F16C.
    unsigned unused = 0;
    unsigned features = 0;
    return __builtin_cpu_supports("avx2") &&
           __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
  }();
  return has_both;
}
#endif

void widen_row(DType dtype, float* to, const void* from, int64_t count) {
  (dtype == DType::kFloat16 ? widen_row_of<Float16> : widen_row_of<BFloat16>)(to, from, count);
}

void narrow_row(DType dtype, void* to, const float* from, int64_t count) {
  (dtype == DType::kFloat16 ? narrow_row_to<Float16> : narrow_row_to<BFloat16>)(to, from, count);
}

}  // namespace shardtensor::internal
