#pragma once

// These functions convert consecutive elements between float32 and a 16-bit `dtype` on the CPU,
// with the bits that `cast` gives.

#include <cstdint>

#include "shardtensor/base/dtype.h"

namespace shardtensor::internal {

void widen_row(DType dtype, float* to, const void* from, int64_t count);
void narrow_row(DType dtype, void* to, const float* from, int64_t count);

#ifdef __x86_64__
/// This attribute lets a function use AVX2 and F16C. Call it only if `has_half_vectors()`.
#define SHARDTENSOR_HALF_VECTORS __attribute__((target("avx2,f16c")))
bool has_half_vectors();
#endif

/// Asks for the memory at `bytes` beyond `data`, which need not be valid.
inline void prefetch_beyond(const void* data, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(data) + bytes));
}

}  // namespace shardtensor::internal
