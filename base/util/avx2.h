#pragma once

// This attribute compiles a function, and all that it calls, for AVX2 as well. AVX2 alone has no
// fused multiply-add, so both forms give the same bits.
#if defined(__x86_64__) && !defined(__clang__)
#define SHARDTENSOR_ALSO_IN_AVX2 __attribute__((flatten, target_clones("avx2", "default")))
#else
#define SHARDTENSOR_ALSO_IN_AVX2
#endif
